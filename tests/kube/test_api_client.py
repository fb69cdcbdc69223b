"""The service's API client against a scripted server: what it sends, and how it fails."""

import json

import pytest

from capward.errors import RefusedError, UnavailableError
from capward.mesh.base.errors import ConfigurationError
from capward.mesh.kubernetes import kubeconfig
from capward_kube import cluster
from capward_kube.node_cache import NodeCache
from tests.pods.fakes import TRUST, write_kubeconfig


@pytest.fixture
async def connect(serve, tls, tmp_path):
    """Returns a client of a new scripted server, and the requests that the server gets."""
    clients = []

    def start(respond, **settings):
        server = serve(respond, tls)
        path = write_kubeconfig(tmp_path / "config", server.url, {"token": "t"}, **TRUST | settings)
        clients.append(cluster.Cluster(kubeconfig.load([path], "test")))
        return clients[-1], server.requests

    yield start
    for client in clients:
        await client.close()


def node(name, version, **metadata):
    return {"metadata": {"name": name, "uid": f"uid-{name}", "resourceVersion": version} | metadata}


def events(*changes):
    lines = (
        json.dumps({"type": kind, "object": each}, ensure_ascii=False) for kind, each in changes
    )
    return 200, "".join(f"{line}\n" for line in lines).encode()


async def test_a_binding_names_the_pods_uid_and_a_status_confirms_it(connect):
    client, requests = connect(lambda request: (201, {"kind": "Status", "metadata": {}}))
    await client.bind("team", "p", "pod-uid", "n", {"a": "b"})
    [request] = requests
    assert request.path == "/api/v1/namespaces/team/pods/p/binding"
    assert request.json["metadata"] == {"name": "p", "uid": "pod-uid", "annotations": {"a": "b"}}
    assert request.json["target"] == {"kind": "Node", "name": "n"}
    assert request.headers["Authorization"] == "Bearer t"
    assert request.headers["User-Agent"] == "capward-kube"


@pytest.mark.parametrize(
    ("response", "error", "cause"),
    [
        (None, UnavailableError, "did not answer"),
        ((200, b"<html>hunter2"), UnavailableError, "does not answer as Kubernetes"),
        ((502, b"<html>hunter2"), UnavailableError, "HTTP 502: no Kubernetes status"),
        ((502, ["hunter2"]), UnavailableError, "HTTP 502: no Kubernetes status"),
        ((401, {"status": "Failure", "message": "who?"}), RefusedError, "unauthenticated: who"),
        ((409, {"status": "Failure", "message": "bound"}), RefusedError, "conflict: bound"),
    ],
)
async def test_a_binding_that_fails_was_sent_once(connect, response, error, cause):
    client, requests = connect(lambda request: response)
    with pytest.raises(error, match=cause) as raised:
        await client.bind("team", "p", "pod-uid", "n", {})
    assert len(requests) == 1
    assert "hunter2" not in str(raised.value)


async def test_the_certificate_is_checked_against_the_kubeconfigs_server_name(connect):
    client, requests = connect(lambda request: (200, {}), **{"tls-server-name": "other.example"})
    with pytest.raises(UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
        await client.policy_of("team")
    assert requests == []


async def test_a_wrong_proxy_is_named_without_its_password(connect):
    with pytest.raises(ConfigurationError, match="proxy is not an http or https URL"):
        connect(lambda request: None, **{"proxy-url": "ftp://me:hunter2@127.0.0.1"})


@pytest.mark.heavy
async def test_the_watch_resumes_from_the_last_change(connect, monkeypatch):
    monkeypatch.setattr(cluster, "WATCH_SECONDS", 1)

    def respond(request):
        if "watch=true" not in request.path:
            return 200, {"metadata": {"resourceVersion": "1"}, "items": [node("old", "1")]}
        changes = ("DELETED", node("old", "2")), ("ADDED", node("new", "3"))
        return events(*changes) if "resourceVersion=1" in request.path else events()

    client, requests = connect(respond)
    nodes = NodeCache(client)
    await nodes.watch()
    await nodes.watch()
    assert {name: each.node_uid for name, each in nodes.known.items()} == {"new": "uid-new"}
    assert sum("resourceVersion=3" not in each.path for each in requests) == 2


@pytest.mark.parametrize(
    "answer",
    [
        events(("ERROR", {"status": "Failure", "code": 410, "message": "too old"})),
        events(("MODIFIED", node("a", "2", annotations={"note": "httpx splits at \x85"}))),
        (503, b"away"),
    ],
)
async def test_every_node_is_read_again_after_a_watch_fails(connect, answer):
    listed = {"metadata": {"resourceVersion": "1"}, "items": [node("a", "1")]}
    client, _ = connect(lambda request: answer if "watch=true" in request.path else (200, listed))
    nodes = NodeCache(client)
    for name in ("a", "b"):
        listed["items"] = [node(name, "1")]
        with pytest.raises(UnavailableError):
            await nodes.watch()
        assert list(nodes.known) == [name]
