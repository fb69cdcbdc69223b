"""The command and the Kubernetes adapter, in cases that a real server does not give on demand."""

import json
from datetime import UTC, datetime

import pytest
from ruamel.yaml import YAML

from capward.mesh.kubernetes import access
from capward_reaper import Cluster, ConfigurationError, PodRef, pod_documents
from tests.pods.fakes import TRUST, write_kubeconfig

SCOPE = ("-n", "etl", "-l", "app=etl")
EARLY, LATE = "2020-01-01T00:00:00Z", "2020-01-05T00:00:00Z"
WAITING = {"state": {"waiting": {}}}


def ended(time, code=0):
    return {"state": {"terminated": {"exitCode": code, "finishedAt": time}}}


def listing(main, init=(), containers=1, name="a"):
    metadata = {"name": name, "namespace": "etl", "uid": "u", "resourceVersion": "1"}
    status = {"phase": "Failed", "containerStatuses": main, "initContainerStatuses": init}
    item = {"metadata": metadata | {"labels": {"app": "etl"}}, "status": status}
    return {"metadata": {}, "items": [item | {"spec": {"containers": [{}] * containers}}]}


@pytest.mark.parametrize(
    ("document", "day"),
    [
        (listing([ended(LATE), ended(EARLY)], containers=2), 5),
        (listing([ended(EARLY)], init=[ended(LATE)]), 5),
        (listing([WAITING], init=[ended(EARLY, 1)]), 1),
        (listing([WAITING], init=[ended(EARLY)]), None),
        (listing([ended(EARLY)], containers=2), None),
        (listing([ended(EARLY), ended(None)], containers=2), None),
        (listing([ended(EARLY), ended("1970-01-01T00:00:00Z")], containers=2), None),
        (listing([ended("yesterday")]), None),
        (listing([]), None),
    ],
)
def test_a_pod_finished_when_its_last_container_did(document, day):
    [pod], _ = pod_documents.page(json.dumps(document).encode())
    assert pod.finished_at == (day and datetime(2020, 1, day, tzinfo=UTC))


@pytest.mark.parametrize(
    ("response", "outcome"),
    [
        (None, "unknown"),
        ((504, {"kind": "Status", "message": "Timeout"}), "unknown"),
        ((200, b"<html>Sign in</html>"), "unknown"),
        ((404, b"no such route"), "failed"),
        ((429, {"kind": "Status", "message": "slow down"}), "failed"),
    ],
)
def test_a_delete_is_sent_once_with_its_preconditions(serve, tmp_path, response, outcome):
    server = serve(lambda request: response)
    path = write_kubeconfig(tmp_path / "config", server.url, {"token": "hunter2"})
    with Cluster.from_kubeconfig(path, "test") as cluster:
        assert cluster.delete("etl", PodRef("a", "u", "1")).outcome == outcome
    [request] = server.requests
    assert request.json["preconditions"] == {"uid": "u", "resourceVersion": "1"}
    assert "Authorization" not in request.headers  # plain HTTP


@pytest.mark.parametrize("source", ["file", "plugin"])
def test_the_token_is_renewed_between_deletes_and_a_401_is_not_resent(
    serve, tls, tmp_path, monkeypatch, source
):
    server = serve(lambda request: (401, {"kind": "Status", "message": "Unauthorized"}), tls)
    secret = tmp_path / "secret"

    def store(token):
        secret.write_text(token if source == "file" else json.dumps({"status": {"token": token}}))

    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "cat"}
    users = {"file": {"tokenFile": "secret"}, "plugin": {"exec": plugin | {"args": [str(secret)]}}}
    path = write_kubeconfig(tmp_path / "config", server.url, users[source], **TRUST)
    store("old")
    with Cluster.from_kubeconfig(path, "test") as cluster:
        store("new")
        outcomes = [cluster.delete("etl", PodRef("a", "u", "1")).outcome]
        monkeypatch.setattr(access, "TOKEN_SECONDS", 0)
        outcomes.append(cluster.delete("etl", PodRef("b", "u", "1")).outcome)
        secret.unlink()
        outcomes.append(cluster.delete("etl", PodRef("c", "u", "1")).outcome)
    assert outcomes == ["failed"] * 3
    sent = [each.headers["Authorization"] for each in server.requests]
    assert sent == ["Bearer old", "Bearer new", "Bearer new"]


def test_nothing_is_sent_without_an_identity_or_explicit_credentials(serve, tmp_path):
    server = serve(lambda request: (200, {"kind": "Pod"}))
    path = write_kubeconfig(tmp_path / "ambient", server.url)
    with Cluster.from_kubeconfig(path, "test") as cluster:
        for fields in (("", "u", "1"), ("..", "u", "1"), ("a", "", "1"), ("a", "u", "")):
            assert cluster.delete("etl", PodRef(*fields)).outcome == "failed"
    with Cluster.auto() as cluster, pytest.raises(ConfigurationError, match="explicit"):
        cluster.delete("etl", PodRef("a", "u", "1"))
    with pytest.raises(ConfigurationError, match="both"):
        Cluster.from_kubeconfig(path, None)
    assert server.requests == []


def test_a_server_that_is_down_was_sent_nothing(serve, pods, tmp_path):
    server = serve(lambda request: None)
    server.close()
    path = write_kubeconfig(tmp_path / "ambient", server.url)
    with Cluster.from_kubeconfig(path, "test") as cluster:
        answer = cluster.delete("etl", PodRef("a", "u", "1"))
    assert (answer.outcome, answer.unreachable) == ("failed", True)
    assert pods("plan", *SCOPE).code == 3


def test_only_plan_takes_the_current_context(serve, pods, tmp_path):
    server = serve(lambda request: (200, listing([ended(EARLY)], name="a\x1b[2J")))
    path = write_kubeconfig(tmp_path / "ambient", server.url)
    for partial in ((), ("--context", "test"), ("--kubeconfig", path, "--context", "")):
        refused = pods("apply", *SCOPE, *partial)
        assert (refused.code, "current context" in refused.err) == (2, True)
    assert server.requests == []
    planned = pods("plan", *SCOPE)
    assert "Would delete 1" in planned.out
    assert "\x1b" not in planned.out
    assert [each.method for each in server.requests] == ["GET"]


def test_a_listing_that_breaks_off_deletes_nothing(serve, pods, tmp_path):
    first = listing([ended(EARLY)]) | {"metadata": {"continue": "more"}}
    expired = (410, {"kind": "Status", "message": "the token is too old"})
    server = serve(lambda request: expired if "continue=more" in request.path else (200, first))
    path = write_kubeconfig(tmp_path / "config", server.url)
    result = pods("apply", *SCOPE, "--kubeconfig", path, "--context", "test")
    assert (result.code, "too old" in result.err) == (3, True)
    assert [each.method for each in server.requests] == ["GET", "GET"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("plan", "-n", "etl"), "--selector"),
        (("plan", *SCOPE), "no kubeconfig"),
        (("plan", *SCOPE, "-n", "web"), "one --namespace"),
        (("plan", *SCOPE, "--min-age", "24"), "needs a unit"),
        (("plan", *SCOPE, "--min-age", "soon"), "not a duration"),
        (("apply", *SCOPE, "--in-cluster"), "not inside a cluster"),
        (("apply", *SCOPE, "--in-cluster", "--context", "x"), "cannot be combined"),
        (("render", *SCOPE, "--schedule", "often"), "schedule"),
        (("render", *SCOPE, "--name", "a" * 53), "52"),
        (("render", *SCOPE, "--image", "a\nb: c"), "image"),
        (("render", *SCOPE, "--mesh-url", "https://me:key@mesh"), "without a user"),
    ],
)
def test_bad_input_is_named(pods, arguments, cause):
    result = pods(*arguments, "--json")
    assert result.code == 2
    assert cause in result.json["error"]


@pytest.mark.parametrize("namespace", ["no", "1e3", "0123", "null"])
def test_rendered_yaml_keeps_text_as_text_and_plans_by_default(pods, namespace):
    arguments = ("render", "-n", namespace, "-l", "!keep", "-l", "app in (y,n)")
    reader = YAML(typ="safe", pure=True)
    reader.version = (1, 1)  # what kubectl reads
    manifests = list(reader.load_all(pods(*arguments).out))
    assert manifests == pods(*arguments, "--json").json["items"]
    _, role, _, cron = manifests
    assert role["rules"] == [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]
    [container] = cron["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["capward", "pods", "plan"]
    assert "--selector=!keep,app in (n,y)" in container["args"]
