"""SIGKILL at every step, with a real API server and a real mesh.

The reaper reaches both through a relay, which kills it just before or just after one request.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from capward_cli.local.temporary import own_environment
from tests.pods.control_plane import Namespace
from tests.pods.fakes import validator, write_kubeconfig
from tests.support.mesh import CAPWARD

pytestmark = pytest.mark.kubernetes

STEPS = ["started", *["intent", "delete", "outcome"] * 2, "completed"]
NAMES = ["first", "second"]


@pytest.fixture(scope="module")
def key(mesh):
    made = mesh.cli("key", "create", "reaper", "--role", "recorder", "--json")
    assert made.returncode == 0, made.stdout
    return json.loads(made.stdout)["key"]


def stored(mesh, space, kind):
    query = {"kind": f"pod.{kind}", "limit": 1000}
    items = mesh.http.get("/evidence", params=query).raise_for_status().json()["items"]
    events = [each["detail"] for each in items]
    return {each["pod"]["name"]: each for each in events if each["namespace"] == space.name}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("step", range(len(STEPS)), ids=lambda step: f"{step}-{STEPS[step]}")
def test_no_pod_is_gone_without_a_stored_intent(
    plane, space, mesh, key, serve, pods, tmp_path, monkeypatch, step, when
):
    uids = {name: space.add(name, 50 - index) for index, name in enumerate(NAMES)}

    def forward(request):
        if not request.path.startswith("/api/v1/evidence"):
            return plane.forward(request)
        headers = {name: request.headers.get(name, "") for name in ("X-API-Key", "Content-Type")}
        url = httpx.URL(mesh.connection.api_url + request.path)
        answer = mesh.http.request(request.method, url, content=request.body, headers=headers)
        return answer.status_code, answer.content

    def relay(request):
        if sum(each.method != "GET" for each in server.requests) <= step:
            return forward(request)
        if when == "after":
            forward(request)
        process.kill()
        return None

    server = serve(relay)
    options = space.options(write_kubeconfig(tmp_path / "config", server.url))
    environment = own_environment({"CAPWARD_URL": server.url, "CAPWARD_API_KEY": key})
    process = subprocess.Popen(
        [CAPWARD, "pods", "apply", *options, "--sink", "mesh"], env=environment
    )
    assert process.wait(60) == -9

    happened = STEPS[: step + (when == "after")]
    gone = set(NAMES) - space.names()
    intents, results = (stored(mesh, space, kind) for kind in ("delete_intent", "delete_outcome"))
    assert all(intents[name]["pod"]["uid"] == uids[name] for name in gone)
    for found, kind in ((intents, "intent"), (gone, "delete"), (results, "outcome")):
        assert sorted(found) == NAMES[: happened.count(kind)]

    monkeypatch.setenv("CAPWARD_URL", mesh.connection.api_url)
    monkeypatch.setenv("CAPWARD_API_KEY", key)
    rerun = pods("apply", *space.options(), "--sink", "mesh", "--json")
    validator("apply-report").validate(report := rerun.json)
    assert (rerun.code, report["evidence_durability"]) == (0, "durable_acknowledged")
    assert {each["pod"]["name"]: each["presence"] for each in report["earlier_intents"]} == {
        name: "absent" if name in gone else "present" for name in intents.keys() - results.keys()
    }
    assert {each["pod"]["name"] for each in report["deletions"]} == set(NAMES) - gone
    assert space.names() == set()


def test_a_key_that_the_mesh_refuses_deletes_nothing(space, mesh, pods, monkeypatch):
    space.add("old")
    monkeypatch.setenv("CAPWARD_DIR", str(mesh.directory))
    assert pods("plan", *space.options(), "--sink", "mesh", "--json").json["earlier_intents"] == []
    monkeypatch.setenv("CAPWARD_API_KEY", "not-a-key")
    refused = pods("apply", *space.options(), "--sink", "mesh", "--json")
    assert (refused.code, refused.json["code"]) == (1, "unauthenticated")
    assert space.names() == {"old"}


def test_the_manuals_python_example_runs(plane, mesh, tmp_path):
    (space := Namespace(plane, "etl")).add("old")
    manual = (Path(__file__).parents[2] / "docs" / "pods.md").read_text()
    example = manual.split("```python")[1].split("```")[0].replace('"prod"', '"test"')
    shutil.copy(plane.kubeconfig, tmp_path / "kubeconfig")
    environment = own_environment({"CAPWARD_DIR": mesh.directory})
    printed = subprocess.check_output(
        [sys.executable, "-c", example], cwd=tmp_path, env=environment
    )
    assert printed.endswith(b"succeeded complete\n")
    assert (space.names(), list(stored(mesh, space, "delete_outcome"))) == (set(), ["old"])
