"""Filtering nodes over HTTP, as a scheduler extender does it."""

import asyncio
import random
import time
from collections.abc import Callable
from statistics import median
from typing import Any, Final

import nats

from capward.errors import UnavailableError
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.connect import logins
from capward.mesh.edge.placement import NodeEvidence
from capward_cli import output
from capward_cli.local.temporary import Mesh, temporary_mesh
from capward_cli.nodes import requests

DEVICES: Final = 8
ROUNDS: Final = 15


def _evidence(number: int) -> NodeEvidence:
    """Every tenth node has one device that fails. No two devices have the same free memory."""
    chance = random.Random(number)
    devices = [
        {"id": f"gpu{slot}", "cc_mode": "on", "free_bytes": chance.randrange(2**34, 2**36)}
        for slot in range(DEVICES)
    ]
    if number % 10 == 0:
        devices[-1]["cc_mode"] = "off"
    facts = {"region": "eu", "kernel": "6.12"}
    identity = ("", f"uid-{number}", "boot", "", rfc3339(now_ms()))
    return NodeEvidence(*identity, complete=True, facts=facts, devices=devices)


def _policy(version: int) -> dict[str, Any]:
    return {
        "name": "bench",
        "accepted_sources": ["bench"],
        "max_age_seconds": 86400,
        "node": ["node.region == 'eu'"],
        "device": ["device.cc_mode == 'on'", f"device.free_bytes > {version}"],
    }


async def _report(mesh: Mesh, nodes: int) -> None:
    url = mesh.logins.nats["worker"]

    async def enrol(numbers: range) -> None:
        for number in numbers:
            name = f"node-{number}"
            body = {"worker_id": name, "node": name, "evidence_source": "bench"}
            token = (await asyncio.to_thread(mesh.api.post, "/workers/credentials", body))["token"]
            login: dict[str, Any] = logins.for_worker(url, name, token)
            async with await nats.connect(url, **login) as bus:
                await requests.report(bus, name, token, _evidence(number))

    await asyncio.gather(enrol(range(0, nodes, 2)), enrol(range(1, nodes, 2)))


def _milliseconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - started)


def run(nodes: int) -> dict[str, Any]:
    asked = [{"node": f"node-{n}", "node_uid": f"uid-{n}"} for n in range(nodes)]
    wanted = ["allow" if number % 10 else "deny" for number in range(nodes)]
    with temporary_mesh() as mesh:
        api = mesh.api

        def filter_nodes() -> None:
            found = api.post("/placement/filter", {"policy": "bench", "nodes": asked})["items"]
            if [each["verdict"] for each in found] != wanted:
                raise UnavailableError("the evaluator gave other verdicts than it should")

        output.note(f"enrolling {nodes} nodes")
        asyncio.run(_report(mesh, nodes))
        rounds = []
        for version in range(ROUNDS):
            api.post("/placement/policies", _policy(version))
            first = _milliseconds(filter_nodes)
            time.sleep(0.3)  # the collector indexes the changed verdicts
            plain = _milliseconds(lambda: api.get("/placement/settings"))
            rounds.append((plain, _milliseconds(filter_nodes), first))
    names = ("plain_request_ms", "filter_ms", "first_after_policy_change_ms")
    columns = zip(names, zip(*rounds, strict=True), strict=True)
    figures = {name: round(median(column), 1) for name, column in columns}
    return {"nodes": nodes, "devices_each": DEVICES} | figures
