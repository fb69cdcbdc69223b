"""Declarations from `capward node push` to files on a node, through a real mesh and host."""

import base64
import json
import os
import subprocess
from contextlib import contextmanager

import pytest

from capward.errors import RefusedError
from capward.mesh.edge import nodes
from capward.mesh.protocol import signing, subjects
from capward_cli.local.temporary import own_environment
from capward_cli.nodes import requests
from tests.support.actors import unique
from tests.support.mesh import until

SECRET = "hunter2-in-a-file"
FLEET = "version: 1\nnodes:\n  NODE: {modules: [app]}\n"
MODULE = "version: 1\nresources:\n- {id: conf, type: file, path: /app.conf, content: CONTENT}\n"


class Node:
    def __init__(self, mesh, folder):
        self.mesh, self.folder, self.name = mesh, folder, unique("node")
        (folder / "root").mkdir()
        (folder / "mesh.pem").write_text(mesh.http.get("/node-key").text)
        body = {"worker_id": self.name, "node": self.name, "node_link": True}
        self.token = mesh.http.post("/workers/credentials", json=body).json()["token"]
        self.login = {"CAPWARD_WORKER_ID": self.name, "CAPWARD_WORKER_TOKEN": self.token}
        self.file = folder / "root/app.conf"

    def push(self, serial, content=SECRET, path="/app.conf"):
        resource = {"id": "conf", "type": "file", "path": path, "content": content}
        body = {"version": 1, "host": self.name, "serial": serial, "resources": [resource]}
        return self.mesh.http.put(f"/nodes/{self.name}", json=body)

    def arguments(self, name=None):
        places = ("--key", "mesh.pem"), ("--root", "root"), ("--state", "state")
        return ["node", "link", name or self.name, *(f"{o}={self.folder / p}" for o, p in places)]

    def link(self, name=None):
        return self.mesh.cli(*self.arguments(name), "--every", "0", env=self.login)

    @contextmanager
    def running(self):
        """Yields the file with what the agent prints."""
        command = [self.mesh.capward, *self.arguments(), "--every", "0.1", "--mend", "0.2"]
        environment = own_environment(self.login | {"CAPWARD_DIR": self.mesh.directory})
        with (
            (log := self.folder / "agent.log").open("w") as out,
            subprocess.Popen(command, env=environment, stdout=out, stderr=out) as agent,
        ):
            try:
                yield log
            finally:
                agent.terminate()
            assert agent.wait() == 0

    def status(self):
        found = self.mesh.http.get("/nodes").json().get("items", ())
        return next((each for each in found if each["node"] == self.name), {})

    def records(self):
        query = {"worker": self.name, "kind": "node"}
        return self.mesh.http.get("/evidence", params=query).json()["items"][::-1]


@pytest.fixture
def node(mesh, tmp_path):
    return Node(mesh, tmp_path)


def test_modules_are_planned_pushed_and_applied(mesh, node, tmp_path):
    (tmp_path / "modules").mkdir()
    (fleet := tmp_path / "fleet.yaml").write_text(FLEET.replace("NODE", node.name))
    module = tmp_path / "modules/app.yaml"

    def run(command):
        done = mesh.cli("node", command, node.name, "-f", fleet, "--json")
        assert SECRET not in done.stdout + done.stderr
        (item,) = json.loads(done.stdout)["items"]
        return item["serial"], [(each["action"], each["fields"]) for each in item["changes"]]

    module.write_text(MODULE.replace("CONTENT", "first"))
    assert run("plan") == (1, [("add", [])])
    assert node.status() == {}
    assert run("push") == (1, [("add", [])])
    assert run("push") == (1, [])
    module.write_text(MODULE.replace("CONTENT", SECRET))
    assert run("push") == (2, [("change", ["content"])])
    assert mesh.cli("node", "status", node.name).returncode == 1
    assert node.link().returncode == 0
    assert node.file.read_text() == SECRET
    assert mesh.cli("node", "status", node.name).returncode == 0
    intent, outcome = node.records()
    assert (intent["kind"], outcome["detail"]["state"]) == ("node.intent", "applied")
    assert intent["operation"] == outcome["operation"]
    assert intent["detail"]["digest"] == node.status()["digest"]
    assert SECRET not in mesh.http.get("/evidence", params={"limit": 1000}).text + mesh.logs()


def test_a_running_agent_catches_up_after_an_outage_and_mends_drift(mesh, node):
    node.push(1, "one").raise_for_status()
    with node.running():
        until(lambda: node.status()["state"] == "applied", 30)
        mesh.kill("nats")
        mesh.wait_healthy()
        until(lambda: node.push(2, "two").is_success)
        until(lambda: node.status().get("applied_serial") == 2, 45)
        node.file.write_text("drifted")
        until(lambda: node.file.read_text() == "two")
    kinds = [each["kind"] for each in node.records()]
    assert (kinds[:2], kinds[-2:]) == (["node.intent", "node.outcome"],) * 2


def test_a_forgotten_node_is_left_alone_until_the_next_push(mesh, node):
    node.push(1, "one").raise_for_status()
    with node.running() as log:
        until(lambda: node.status()["state"] == "applied", 30)
        mesh.http.delete(f"/nodes/{node.name}").raise_for_status()
        until(lambda: "nothing is pushed" in log.read_text(), 30)
        node.file.write_text("by hand")
        assert (node.link().returncode, node.file.read_text()) == (1, "by hand")
        node.push(1, "one").raise_for_status()
        until(lambda: node.status()["state"] == "applied", 30)
    assert node.file.read_text() == "one"


def test_a_look_that_finds_no_drift_renews_the_status_and_adds_no_evidence(node):
    node.push(1).raise_for_status()
    with node.running():
        until(lambda: node.status()["state"] == "applied", 30)
        first = node.status()["reported_at"]
        until(lambda: node.status()["reported_at"] > first, 30)
    assert (node.status()["state"], node.status()["applied_serial"]) == ("applied", 1)
    assert [each["kind"] for each in node.records()] == ["node.intent", "node.outcome"]


@pytest.mark.parametrize("option", ["--root", "--state"])
def test_an_empty_folder_name_is_not_the_current_directory(mesh, node, option):
    done = mesh.cli(*node.arguments(), option, "", "--every", "0", env=node.login)
    assert (done.returncode, f"{option} is empty" in done.stderr) == (2, True)


def test_nothing_is_applied_unless_signed_and_addressed_to_this_node(node):
    node.push(1).raise_for_status()
    assert node.link("another").returncode == 1
    assert node.records()[-1]["code"] == "wrong_host"
    (node.folder / "mesh.pem").write_text(signing.public_pem(signing.new_key().public_key()))
    assert node.link().returncode == 1
    assert (node.records()[-1]["code"], node.status()["state"]) == ("signature_invalid", "refused")
    assert not node.file.exists()


def test_a_failed_step_shows_in_the_status(node):
    node.file.write_text("somebody else's")
    node.push(1).raise_for_status()
    assert node.link().returncode == 1
    status = node.status()
    assert (status["state"], status["resource"], status["applied_serial"]) == (
        "failed",
        "conf",
        None,
    )
    assert node.push(1, "changed").status_code == 409
    node.push(2, path="/other.conf").raise_for_status()
    assert node.status()["state"] == "pending"


def test_a_declaration_at_the_limit_arrives(node):
    content = os.urandom(nodes.DECLARATION_BYTES // 2 - 200).hex()
    assert node.push(1, content + "x" * 400).status_code == 413
    node.push(1, content).raise_for_status()
    assert node.link().returncode == 0
    assert node.file.read_text() == content


async def test_only_the_link_credential_fetches_and_others_cannot_listen_in(scene, node):
    node.push(1).raise_for_status()
    bus, overheard, key = await scene.connect("worker"), [], os.urandom(32)

    async def overhear(message):
        overheard.append(message.data)

    async def fetch(name, token):
        try:
            return await requests.ask(bus, subjects.NODE_FETCH, name, token, nodes.Fetch(key))
        except RefusedError as error:
            return error.code

    await bus.subscribe("_INBOX.>", cb=overhear)
    assert await fetch(node.name, "") == "token_missing"
    assert await fetch("plain", scene.credential("plain", node=node.name)) == "forbidden"
    assert await fetch("next", scene.credential("next", node="next", node_link=True)) == b"null"
    sealed = base64.b64decode(json.loads(await fetch(node.name, node.token)))
    assert SECRET.encode() in signing.unsealed(key, sealed)
    assert overheard
    assert SECRET.encode() not in b"".join([*overheard, sealed])
    for scope, scope_id in (("registry", f"node:{node.name}"), ("system", "node_declarations")):
        read = scene.http.get("/config", params={"scope": scope, "scope_id": scope_id})
        assert SECRET not in read.text
