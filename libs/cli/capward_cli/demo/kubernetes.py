"""`capward demo kubernetes`. Each step yields what it saw, or raises a CapwardError."""

import asyncio
import os
import re
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import httpx
import msgspec
import nats

from capward.errors import CapwardError
from capward.mesh.connect.connection_file import ConnectionFile
from capward.mesh.connect.logins import for_worker
from capward.mesh.edge.placement import Candidate, NodeEvidence
from capward_cli import collectors, output
from capward_cli.api import Api
from capward_cli.demo.control_plane import MERGE, ClusterError, ControlPlane, accepted, find
from capward_cli.demo.protected_cluster import ProtectedCluster, pod, pods
from capward_cli.local.temporary import Mesh, temporary_mesh
from capward_cli.nodes import requests
from capward_kube import names

TEAM: Final = "team-a"
OTHER_TEAM: Final = "team-b"
POLICY: Final = {
    "name": "confidential",
    "accepted_sources": ["inventory", "mock"],
    "max_age_seconds": 3600,
    "node": ["node.region == 'eu'"],
    "device": ["device.cc_mode == 'on'"],
}
ELIGIBLE: Final = "eu-1"
NODES: Final = {  # the region, and each device's cc_mode
    ELIGIBLE: ("eu", ("on", "on")),
    "eu-2": ("eu", ("on", "off")),
    "us-1": ("us", ("on", "on")),
}


class MockCollectors:
    """One attested mock collector for each node."""

    def __init__(self, logins: ConnectionFile, api: Api) -> None:
        self._url, self._api = logins.nats["worker"], api
        self._tokens: dict[str, str] = {}

    def report(self, node: Candidate, region: str, modes: tuple[str, ...]) -> None:
        worker_id = f"collector-{node.node}"
        if worker_id not in self._tokens:
            credential = {"worker_id": worker_id, "node": node.node, "evidence_source": "mock"}
            self._tokens[worker_id] = self._api.post("/workers/credentials", credential)["token"]
        devices = [{"id": f"gpu-{n}", "cc_mode": mode} for n, mode in enumerate(modes)]
        seen = NodeEvidence(**msgspec.structs.asdict(node), complete=True, devices=devices)
        evidence = collectors.mock(seen, {"region": region})

        async def send() -> None:
            token = self._tokens[worker_id]
            login: dict[str, Any] = for_worker(self._url, worker_id, token)
            async with await nats.connect(self._url, **login) as bus:
                await requests.report(bus, worker_id, token, evidence)

        asyncio.run(send())


def _expect_refusal(response: httpx.Response, expected: str, what: str) -> None:
    if response.status_code != 403 or expected not in response.text:
        got = f"HTTP {response.status_code}, not 403 with {expected}: {response.text[:300]}"
        raise ClusterError(f"{what} got {got}")


class Demo:
    def __init__(self, mesh: Mesh, plane: ControlPlane) -> None:
        self._logins, self._api, self._plane = mesh.logins, mesh.api, plane
        key = mesh.api.post("/keys", {"name": "kube", "role": "placer"})["key"]
        self._cluster = ProtectedCluster(plane, mesh.logins.api_url, key)
        self._collectors = MockCollectors(mesh.logins, mesh.api)
        self._operations: set[str] = set()

    def steps(self) -> Iterator[str]:
        cluster = self._cluster
        self._api.post("/placement/policies", POLICY)
        cluster.start_kube()
        cluster.start_scheduler()
        cluster.add_namespace(TEAM, str(POLICY["name"]))
        cluster.add_namespace(OTHER_TEAM, str(POLICY["name"]), user="another-tenant")
        nodes = {name: cluster.add_node(name, name=name) for name in NODES}
        for name, node in nodes.items():
            self._collectors.report(node, *NODES[name])
        version = accepted(self._plane.http.get("/version"))["gitVersion"].partition("-")[0]
        yield f"Kubernetes {version} has {len(nodes)} fake Nodes, each with mock evidence"

        self._submit("first")
        cluster.wait_until_unbound(TEAM, "first", "SOURCE_NOT_ACCEPTED")
        yield "The production profile rejects mock, though the policy lists it: SOURCE_NOT_ACCEPTED"

        self._api.put("/placement/settings", {"profile": "lab-simulated"})
        for name in (others := ("second", "third")):
            self._submit(name)
        for name in ("first", *others):
            self._expect_bound(name, ELIGIBLE)
        yield f"Under lab-simulated, 3 Pods bind to {ELIGIBLE}, the only eligible node"

        self._submit("picky", nodeSelector={"name": "eu-2"})
        message = cluster.wait_until_unbound(TEAM, "picky", "RULE_FAILED")
        why = re.sub(r"^.*?(?=\[lab)|, \d+ node\(s\).*", "", message)  # only capward's part
        yield f"A Pod that insists on eu-2 is denied: {why}"

        yield from self._try_bypasses("picky")
        yield from self._try_tenant_rights("picky")

        self._collectors.report(nodes["eu-2"], "eu", ("on", "on"))
        self._expect_bound("picky", "eu-2")
        yield "New evidence makes eu-2 eligible, and the waiting Pod binds to it"

        yield from self._pause_evaluator()
        for kind in ("placement.bind_intent", "placement.bind_outcome"):
            self._wait_for_evidence(kind)
        yield f"The evidence has the intent and the outcome of all {len(self._operations)} bindings"

    def _submit(self, name: str, **spec: Any) -> None:
        accepted(self._cluster.tenant.post(pods(TEAM), json=pod(name, **spec)))

    def _expect_bound(self, name: str, node: str) -> None:
        found = self._cluster.wait_until_bound(TEAM, name)
        place, annotations = found["spec"]["nodeName"], found["metadata"]["annotations"]
        if place != node:
            raise ClusterError(f"the Pod {name} is on {place}, not on {node}")
        if annotations[names.PROFILE] != "lab-simulated":
            raise ClusterError(f"the Pod {name} does not name the profile")
        self._operations.add(annotations[names.OPERATION])

    def _try_bypasses(self, waiting: str) -> Iterator[str]:
        """As the cluster's admin, whom RBAC does not stop."""
        admin, own = self._plane.http, f"{pods(TEAM)}/{waiting}"
        root = {"name": "root", "image": "none", "securityContext": {"privileged": True}}
        weaker = pod("stray") | {"metadata": {"name": "stray", "labels": {names.POLICY: "any"}}}
        host_path = [{"name": "host", "hostPath": {"path": "/"}}]
        for what, body, code in (
            ("Another scheduler", pod("a", schedulerName="default-scheduler"), "SCHEDULER_ROUTE"),
            ("A Pod with spec.nodeName", pod("a", nodeName="us-1"), "NODE_NAME_SET"),
            ("A hostPath volume", pod("a", volumes=host_path), "HOST_ACCESS"),
            ("A privileged container", pod("a", containers=[root]), "HOST_ACCESS"),
            ("A Pod that names a weaker policy", weaker, "POLICY_OVERRIDE"),
        ):
            _expect_refusal(admin.post(pods(TEAM), json=body), code, what)
            yield f"{what} is refused: {code}"
        debugger = {"spec": {"ephemeralContainers": [root]}}
        added = admin.patch(f"{own}/ephemeralcontainers", json=debugger, headers=MERGE)
        _expect_refusal(added, "HOST_ACCESS", "an ephemeral container")
        yield "A privileged ephemeral container is refused: HOST_ACCESS"
        binding = {"metadata": {"name": waiting}, "target": {"kind": "Node", "name": "us-1"}}
        for what, path in (
            ("pods/binding", f"{own}/binding"),
            ("the older bindings resource", f"/api/v1/namespaces/{TEAM}/bindings"),
        ):
            _expect_refusal(admin.post(path, json=binding), "DIRECT_BINDING", what)
            yield f"Even an admin cannot bind through {what}: DIRECT_BINDING"

    def _try_tenant_rights(self, waiting: str) -> Iterator[str]:
        tenant, relabel = self._cluster.tenant, {"metadata": {"labels": {names.POLICY: "any"}}}
        binding = {"metadata": {"name": waiting}, "target": {"name": "us-1"}}
        attempts = {
            "run Pods in another namespace": tenant.post(pods(OTHER_TEAM), json=pod("a")),
            "change its namespace's policy": tenant.patch(
                f"/api/v1/namespaces/{TEAM}", json=relabel, headers=MERGE
            ),
            "label a Node": tenant.patch("/api/v1/nodes/us-1", json=relabel, headers=MERGE),
            "bind": tenant.post(f"{pods(TEAM)}/{waiting}/binding", json=binding),
        }
        for what, response in attempts.items():
            _expect_refusal(response, "is forbidden: User", f"the tenant's attempt to {what}")
        yield f"RBAC does not let the tenant {', or '.join(attempts)}"

    def _pause_evaluator(self) -> Iterator[str]:
        evaluators = self._logins.pids["evaluator"]
        try:
            for pid in evaluators:  # frozen, since `up` would restart one that ended
                os.kill(pid, signal.SIGSTOP)
            self._submit("patient", nodeSelector={"name": ELIGIBLE})
            self._cluster.wait_until_unbound(TEAM, "patient", "EVALUATOR_UNAVAILABLE")
            yield "Nothing binds while the evaluator is down: EVALUATOR_UNAVAILABLE"
        finally:
            for pid in evaluators:
                os.kill(pid, signal.SIGCONT)
        self._expect_bound("patient", ELIGIBLE)
        yield "When it is back, that Pod binds"

    def _wait_for_evidence(self, kind: str) -> None:
        def complete() -> bool:
            records = self._api.pages("/evidence", 1000, {"kind": kind})
            return self._operations <= {each["operation"] for each in records}

        self._plane.wait(f"the evidence has each {kind}", complete)


def run() -> bool:
    for program in ("etcd", "kube-apiserver", "kube-scheduler"):
        find(program)
    output.note("Starting a mesh and a Kubernetes control plane in a temporary folder...")
    steps = []
    with (
        temporary_mesh() as mesh,
        tempfile.TemporaryDirectory(prefix="capward-") as folder,
        ControlPlane(Path(folder)) as plane,
    ):
        plane.start()
        try:
            for step in Demo(mesh, plane).steps():
                steps.append(output.step(step, ok=True))
        except (CapwardError, httpx.HTTPError) as error:
            steps.append(output.step(str(error), ok=False))
    passed = all(step["ok"] for step in steps)
    output.result({"ok": passed, "steps": steps})
    if passed:
        output.say("")
        output.say(f"All {len(steps)} steps passed. The evidence was simulated, and no Pod ran.")
    return passed
