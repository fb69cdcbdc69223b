"""Placement on a running mesh: collectors, policies, and where jobs go."""

import asyncio
import json
import signal

import pytest

from capward.errors import RefusedError
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.edge.placement import NodeEvidence
from capward_cli.nodes import requests
from tests.support.actors import stays, unique
from tests.support.mesh import eventually


class Site:
    """A scene whose topic names a policy."""

    def __init__(self, scene, bus):
        self.scene, self.bus, self.policy = scene, bus, unique("policy")
        self.tokens = {}
        self.set(mode="enforce", profile="production")
        self.put_policy()
        scene.put_topic(placement_policy=self.policy)

    def set(self, **settings):
        self.scene.http.put("/placement/settings", json=settings).raise_for_status()

    def put_policy(self, **fields):
        policy = {
            "name": self.policy,
            "accepted_sources": ["probe", "mock"],
            "max_age_seconds": 600,
            "node": ["node.region == 'eu'"],
        }
        self.scene.post("/placement/policies", policy | fields)

    def node(self, source="probe"):
        name = unique("node")
        self.tokens[name] = self.scene.credential(name, node=name, evidence_source=source)
        return name

    async def report(self, name, /, region="eu", ahead_ms=0, token=None, **fields):
        await asyncio.sleep(0.002)  # observations are told apart by the millisecond
        said = {"node_uid": "uid", "incarnation": "one", "complete": True} | fields
        at = rfc3339(now_ms() + ahead_ms)
        evidence = NodeEvidence(observed_at=at, facts={"region": region}, **said)
        await requests.report(
            self.bus, name, self.tokens[name] if token is None else token, evidence
        )

    async def worker(self, node, attested=True):
        name = unique("worker")
        token = self.scene.credential(name, node=node)
        return await self.scene.worker(name, token if attested else "", max_parallel_jobs=8)

    def codes(self, node, **known):
        body = {"policy": self.policy, "node": node} | known
        return [each["code"] for each in self.scene.post("/placement/evaluate", body)["reasons"]]

    def explained(self, worker):
        parts = self.scene.http.get(f"/explain/topic/{self.scene.topic}").json()["workers"]
        return [r["code"] for part in parts if part["name"] == worker.id for r in part["reasons"]]

    async def holds(self, worker, code):
        """A job sent at once after a change must not go out on the verdict from before it."""
        had, job_id = len(worker.jobs), await self.scene.stored()
        await eventually(lambda: code in self.explained(worker))
        await stays(lambda: len(worker.jobs) == had, 0.3)
        assert self.scene.job(job_id)["state"] == "PENDING"
        return job_id


@pytest.fixture
async def site(scene):
    return Site(scene, await scene.connect("worker"))


async def refusal(report):
    with pytest.raises(RefusedError) as caught:
        await report
    return caught.value.code


async def test_only_an_attested_collector_reports_and_only_on_its_own_node(site, scene):
    node, other = site.node(), site.node()
    assert await refusal(site.report(node, token="")) == "token_missing"
    assert await refusal(site.report(node, token=site.tokens[other])) == "token_invalid"
    assert await refusal(site.report(node, node=other)) == "forbidden"
    assert await refusal(site.report(node, source="inventory")) == "forbidden"
    assert await refusal(site.report(node, region="x" * 70_000)) == "packet_too_large"
    deep = json.loads("[" * 200 + "]" * 200)
    assert await refusal(site.report(node, region=deep)) == "payload_too_deep"
    site.tokens["plain"] = scene.credential("plain", node=node)
    assert await refusal(site.report("plain")) == "forbidden"
    assert site.codes(node) == site.codes(other) == ["EVIDENCE_MISSING"]
    site.tokens[node] = scene.credential(node)  # a rotation keeps node and source
    await site.report(node)
    assert site.codes(node) == []
    scene.revoke(node)
    assert await refusal(site.report(node)) == "worker_revoked"


async def test_only_newer_evidence_replaces_and_an_old_incarnation_never_returns(site, scene, mesh):
    node = site.node()
    await site.report(node, "us")
    assert await refusal(site.report(node, ahead_ms=-60_000)) == "conflict"
    assert await refusal(site.report(node, ahead_ms=60_000)) == "invalid_request"
    assert site.codes(node) == ["RULE_FAILED"]
    await site.report(node, incarnation="two", ahead_ms=200)
    assert site.codes(node, incarnation="two") == []
    assert site.codes(node, incarnation="one") == ["INCARNATION_CHANGED"]
    assert scene.http.delete(f"/placement/nodes/{node}").status_code == 204
    await asyncio.to_thread(mesh.kill, "evaluator")
    await asyncio.to_thread(mesh.wait_healthy)
    assert await refusal(site.report(node, incarnation="one")) == "conflict"
    assert site.codes(node) == ["EVIDENCE_MISSING"]


async def test_a_policy_is_compiled_when_registered_and_kept_while_named(site, scene):
    broken = {"name": "x", "accepted_sources": ["a"], "max_age_seconds": 1, "node": ["node.a =="]}
    assert "does not compile" in scene.http.post("/placement/policies", json=broken).json()["error"]
    topic = {"name": scene.topic, "pool": scene.pool, "placement_policy": "x"}
    assert scene.http.post("/topics", json=topic).status_code == 400
    patch = {"scope": "system", "scope_id": "placement_policies", "data": {"x": broken}}
    assert scene.http.post("/config", json=patch).status_code == 403
    assert scene.http.post("/config", json={"placement": {"mode": "on"}}).status_code == 400
    assert scene.http.delete(f"/placement/policies/{site.policy}").status_code == 409
    scene.put_topic()
    assert scene.http.delete(f"/placement/policies/{site.policy}").status_code == 204


async def test_jobs_go_only_to_attested_workers_on_allowed_nodes(site, scene):
    good, bad = site.node(), site.node()
    await site.report(bad, "us")
    passed_over = {
        await site.worker(bad): "RULE_FAILED",
        await site.worker(good, attested=False): "EVIDENCE_MISSING",
        await scene.worker(labels={"node": good}): "EVIDENCE_MISSING",
    }
    worker = await site.worker(good)
    job_ids = [await site.holds(worker, "EVIDENCE_MISSING")]
    (why,) = scene.http.get(f"/explain/job/{job_ids[0]}").json()["reasons"]
    assert "capward placement nodes" in why["message"]
    await site.report(good)
    job_ids += [await scene.submit() for _ in range(5)]
    assert {await worker.work() for _ in job_ids} == set(job_ids)
    for other, code in passed_over.items():
        assert (other.jobs, site.explained(other)) == ([], [code])
        assert not scene.seen(other.id).get("topics")
    await eventually(lambda: scene.seen(worker.id).get("topics") == [scene.topic])
    (sent,) = scene.evidence(job=job_ids[0], kind="job.dispatch")
    assert sent["detail"]["placement"].items() >= {"verdict": "allow", "node": good}.items()
    verdicts = [each["detail"] for each in scene.evidence(kind="placement.verdict")]
    history = [
        each["verdict"]
        for each in verdicts
        if (each["node"], each["policy"]) == (good, site.policy)
    ]
    assert (history[0], history[-1]) == ("indeterminate", "allow")


async def test_no_verdict_outlives_its_policy_profile_incarnation_or_evidence(site, scene):
    site.set(profile="lab-simulated")
    await site.report(node := site.node("mock"))
    worker = await site.worker(node)
    assert await scene.submit() == await worker.work()

    site.put_policy(node=["false"])
    held = await site.holds(worker, "RULE_FAILED")
    site.put_policy()
    assert await worker.work() == held

    site.set(profile="production")
    held = await site.holds(worker, "SOURCE_NOT_ACCEPTED")
    site.set(profile="lab-simulated")
    assert await worker.work() == held
    last = scene.evidence(job=held, kind="job.dispatch")[-1]
    assert last["detail"]["placement"]["profile"] == "lab-simulated"

    await site.report(node, incarnation="two", complete=False)
    held = await site.holds(worker, "EVIDENCE_INCOMPLETE")
    site.put_policy(max_age_seconds=3)
    await site.report(node, incarnation="two")
    assert await worker.work() == held

    await eventually(lambda: site.codes(node) == ["EVIDENCE_STALE"])
    await site.holds(worker, "EVIDENCE_STALE")


async def test_observe_sends_the_job_and_records_what_would_be_blocked(site, scene):
    site.set(mode="observe")
    await site.report(node := site.node(), "us")
    worker = await site.worker(node)
    job_id = await scene.submit()
    assert await worker.work() == job_id
    (sent,) = scene.evidence(job=job_id, kind="job.dispatch")
    assert sent["code"] == "RULE_FAILED"
    assert sent["detail"]["placement"].items() >= {"verdict": "deny", "mode": "observe"}.items()


async def test_a_silent_evaluator_blocks_placed_jobs_and_no_others(site, scene, mesh):
    await site.report(node := site.node())
    free = scene.put_topic(name=f"job.{unique('free')}")
    token = scene.credential(name := unique("w"), node=node, allowed_topics=[scene.topic, free])
    worker = await scene.worker(name, token, max_parallel_jobs=8)
    assert await scene.submit() == await worker.work()
    mesh.kill("evaluator", signal.SIGSTOP)
    try:
        held = await site.holds(worker, "EVALUATOR_UNAVAILABLE")
        assert await scene.submit(topic=free) == await worker.work()
        assert site.codes(node) == ["EVALUATOR_UNAVAILABLE"]
    finally:
        mesh.kill("evaluator", signal.SIGCONT)
    assert await worker.work() == held
    assert scene.job(held)["attempts"] == 1


async def test_while_a_job_waits_for_the_evaluator_others_pass_it_and_so_does_its_cancel(
    site, scene, mesh
):
    await site.report(node := site.node())
    free = scene.put_topic(name=f"job.{unique('free')}")
    token = scene.credential(name := unique("w"), node=node, allowed_topics=[scene.topic, free])
    worker = await scene.worker(name, token, max_parallel_jobs=2)
    assert await scene.submit() == await worker.work()
    mesh.kill("evaluator", signal.SIGSTOP)
    try:
        jobs = [{"topic": topic, "payload": {}} for topic in (scene.topic, free)]
        items = scene.post("/jobs/batch", {"jobs": jobs})["items"]
        placed, other = (each["job_id"] for each in items)
        assert await worker.work() == other
        assert scene.post(f"/jobs/{placed}/cancel", {})["state"] == "CANCELLED"
    finally:
        mesh.kill("evaluator", signal.SIGCONT)
    later = {await scene.submit() for _ in range(2)}
    await eventually(lambda: len(worker.jobs) == 4)  # both slots are free again
    assert {await worker.work() for _ in later} == later
    intents = sorted(scene.evidence(kind="job.dispatch"), key=lambda each: each["index"])
    assert next(each["job"] for each in intents if each["job"] in (placed, other)) == other


async def test_a_binding_has_an_intent_only_if_it_is_allowed(site, scene):
    await site.report(node := site.node())
    body = {"policy": site.policy, "node": node, "namespace": "a", "pod": "p", "pod_uid": "1"}
    refused = scene.post("/placement/bindings", body | {"node_uid": "other"})
    assert (refused["decision"]["verdict"], refused["operation"]) == ("deny", "")
    operation = scene.post("/placement/bindings", body | {"node_uid": "uid"})["operation"]

    def open_intents():
        return [
            each["operation"] for each in scene.http.get("/evidence/incomplete").json()["items"]
        ]

    assert operation in open_intents()
    scene.post(f"/placement/bindings/{operation}/outcome", {"result": "bound"})
    assert operation not in open_intents()


def test_the_commands_take_this_machine_from_inventory_to_allow(mesh, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(
        "name: here\naccepted_sources: [inventory]\nmax_age_seconds: 600\n"
        "node: [\"node.cpus >= 1 && node.rack == 'r1'\"]\n"
    )
    assert mesh.cli("placement", "add", policy).returncode == 0
    made = mesh.cli("credential", "create", "me", "--node", "me", "--evidence-source", "inventory")
    login = {"CAPWARD_WORKER_ID": "me", "CAPWARD_WORKER_TOKEN": made.stdout.strip()}
    assert mesh.cli("placement", "collect", "mock", env=login).returncode == 1
    assert (
        mesh.cli("placement", "collect", "inventory", "--fact", "rack=r1", env=login).returncode
        == 0
    )
    found = json.loads(mesh.cli("placement", "nodes", "--json").stdout)["items"]
    (decisions,) = [each["decisions"] for each in found if each["node"] == "me"]
    assert [each["verdict"] for each in decisions if each["policy"] == "here"] == ["allow"]
    assert login["CAPWARD_WORKER_TOKEN"] not in mesh.logs()
