"""The reaper against a real kube-apiserver."""

import base64
import json
import shutil
from functools import partial

import pytest

import capward_reaper as reaper
from capward_reaper import Cluster, Policy, cluster
from tests.pods.control_plane import Namespace, write_certificate
from tests.pods.fakes import validator, write_kubeconfig
from tests.support.mesh import until

pytestmark = pytest.mark.kubernetes


def outcomes(report):
    return [(each["pod"]["name"], each["outcome"]) for each in report["deletions"]]


def test_apply_deletes_what_plan_said_and_nothing_else(plane, space, pods, monkeypatch):
    monkeypatch.setattr(cluster, "PAGE_PODS", 2)
    (neighbour := Namespace(plane)).add("old")
    for name, hours in (("old", 50), ("oldest", 70), ("spared", 30), ("young", 1)):
        space.add(name, hours)
    space.add("running", None, "Running")
    space.add("evicted", None, "Failed")
    space.add("foreign", labels={"app": "web"})
    space.add("held", 60, finalizers=["example.com/hold"])
    space.add("leaving", finalizers=["example.com/hold"])
    space.remove("leaving")
    before = space.names()

    planned = pods("plan", *space.options(), "--limit", 3, "--json").json
    validator("plan-report").validate(planned)
    assert {each["pod"]["name"]: each["reason"] for each in planned["pods"]} == {
        **dict.fromkeys(("oldest", "held", "old"), "expired"),
        "spared": "over_limit",
        "young": "too_young",
        "running": "not_finished",
        "evicted": "finish_time_unknown",
        "leaving": "terminating",
    }
    assert space.names() == before

    applied = pods("apply", *space.options(), "--limit", 3, "--json")
    validator("apply-report").validate(report := applied.json)
    assert applied.code == 0
    assert outcomes(report) == [("oldest", "deleted"), ("held", "deleted"), ("old", "deleted")]
    assert "example.com/hold" in report["deletions"][1]["detail"]
    assert report["credentials"] == {"mode": "kubeconfig", "context": "test", "explicit": True}
    assert (space.names(), neighbour.names()) == (before - {"oldest", "old"}, {"old"})
    events = [json.loads(line) for line in applied.err.splitlines()]
    assert [each["sequence"] for each in events] == list(range(1, 9))
    for event in events:
        validator("event").validate(event)
    assert plane.token not in applied.out + applied.err


def test_selectors_mean_the_same_here_and_in_kubernetes(plane, space):
    for name, labels in {"a": {"x.io/k": "1"}, "b": {"x.io/k": ""}, "c": {"j": "2"}}.items():
        space.add(name, labels=labels)
    expected = {"x.io/k": "ab", "!x.io/k": "c", "x.io/k=": "b", "x.io/k != 1": "bc"}
    expected |= {"j in (2, 3)": "c", "j notin (2,3),x.io/k==1": "a"}
    with Cluster.from_kubeconfig(plane.kubeconfig, "test") as inventory:
        for selector, names in expected.items():
            report = reaper.plan(Policy(space.name, selector), inventory=inventory)
            found = {each.pod.name: each.reason for each in report.pods}
            assert found == dict.fromkeys(names, "expired"), selector


def test_pods_that_move_after_the_listing_are_told_apart(plane, space, pods, serve, tmp_path):
    for hours, name in enumerate(("last", "lost", "reborn", "edited", "gone"), 30):
        space.add(name, hours)

    def meddle(request):
        name = request.path.rpartition("/")[2]
        if name in ("gone", "reborn"):
            space.remove(name)
        if name == "reborn":
            space.add(name)
        if name == "edited":
            space.patch(name, {"metadata": {"labels": {"keep": "yes"}}})
        answer = plane.forward(request)
        return None if name == "lost" else answer

    relay = serve(meddle)
    options = space.options(write_kubeconfig(tmp_path / "config", relay.url))
    result = pods("apply", *options, "--json")
    assert outcomes(result.json) == [
        ("gone", "already_gone"),
        ("edited", "changed"),
        ("reborn", "changed"),
        ("lost", "unknown"),
    ]
    assert (result.code, result.json["evidence_status"]) == (1, "complete")
    assert [each.method for each in relay.requests].count("DELETE") == 4
    assert space.names() == {"edited", "reborn", "last"}


def test_events_can_go_to_a_file_and_the_report_to_a_person(space, pods, tmp_path):
    space.add("old")
    assert pods("apply", *space.options(), "--events", tmp_path).code == 2
    assert space.names() == {"old"}
    result = pods("apply", *space.options(), "--events", tmp_path / "events")
    assert "deleted=1" in result.out
    assert "complete, process_ordered" in result.out
    assert len((tmp_path / "events").read_text().splitlines()) == 4


def test_each_kind_of_credential_is_accepted_and_wrong_ones_are_not(plane, space, pods, tmp_path):
    def plan_as(user):
        return pods("plan", *space.options(plane.write_kubeconfig(tmp_path / "config", user)))

    key = base64.b64encode((plane.folder / "client.key").read_bytes()).decode()
    certificate = {"client-certificate": str(plane.folder / "client.crt"), "client-key-data": key}
    printed = {"name": "OUT", "value": json.dumps({"status": {"token": plane.token}})}
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "printenv"}
    assert plan_as(certificate).code == 0
    assert plan_as({"exec": plugin | {"args": ["OUT"], "env": [printed]}}).code == 0
    wrong = plan_as({"token": "hunter2"})
    assert (wrong.code, "unauthenticated" in wrong.err, "hunter2" in wrong.err) == (1, True, False)

    write_certificate(tmp_path, "other")
    distrust = {"certificate-authority": "other.crt"}
    path = write_kubeconfig(tmp_path / "config", plane.url, {"token": plane.token}, **distrust)
    untrusted = pods("plan", *space.options(path))
    assert (untrusted.code, "CERTIFICATE_VERIFY_FAILED" in untrusted.err) == (3, True)


@pytest.mark.parametrize("mode", ["plan", "apply"])
def test_the_rendered_job_works_with_its_own_rights_and_has_no_others(
    plane, pods, tmp_path, monkeypatch, mode
):
    space = Namespace(plane, labels={"pod-security.kubernetes.io/enforce": "baseline"})
    strict = Namespace(plane, labels={"pod-security.kubernetes.io/enforce": "restricted"})
    space.add("old")
    flags = ["--apply"] if mode == "apply" else []
    items = pods("render", "-n", space.name, "-l", "app=etl", *flags, "--json").json["items"]
    for item in items:
        group = "/api/v1" if item["apiVersion"] == "v1" else f"/apis/{item['apiVersion']}"
        path = f"{group}/namespaces/{space.name}/{item['kind'].lower()}s"
        plane.create(path, item, fieldValidation="Strict")
    with_mesh = reaper.render(
        Policy(strict.name, "app=etl"), mesh_url="https://mesh.example", mesh_ca=True
    )
    plane.create(f"{strict.path}/serviceaccounts", with_mesh[0])
    template = with_mesh[3]["spec"]["jobTemplate"]["spec"]["template"]
    plane.create(f"{strict.path}/pods", template | {"metadata": {"name": "a"}}, dryRun="All")

    token = plane.create(f"{space.path}/serviceaccounts/capward-reaper/token", {"spec": {}})
    (tmp_path / "token").write_text(token := token["status"]["token"])
    shutil.copy(plane.authority, tmp_path / "ca.crt")
    with plane.client(token) as own:
        until(lambda: own.get(f"{space.path}/pods").is_success)
        for path in (f"{strict.path}/pods", f"{space.path}/secrets", f"{space.path}/pods/old"):
            assert own.get(path).status_code == 403
        assert own.delete(f"{space.path}/pods").status_code == 403
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    monkeypatch.setattr(Cluster, "in_cluster", partial(Cluster.in_cluster, tmp_path))

    [container] = items[3]["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    result = pods(*container["command"][2:], *container["args"])
    assert (result.code, result.json["report"]) == (0, mode)
    assert result.json["credentials"] == {"mode": "in_cluster", "context": None, "explicit": True}
    if mode == "plan":
        denied = pods("apply", *container["args"])
        assert (denied.code, outcomes(denied.json)) == (1, [("old", "failed")])
    assert space.names() == ({"old"} if mode == "plan" else set())
