"""Who counts as a worker, in each mode."""

import asyncio
import json
import runpy
from pathlib import Path

import pytest
from argon2 import PasswordHasher

from capward.mesh.protocol import subjects
from tests.support.actors import stays, unique
from tests.support.mesh import eventually

WRONG = "f" * 64


@pytest.mark.parametrize(
    ("case", "mode", "standing", "reason"),
    [
        ("right", "off", "attested", ""),
        ("right", "enforce", "attested", ""),
        ("no token", "off", "unattested", "token_missing"),
        ("wrong token", "warn", "flagged", "token_invalid"),
        ("wrong token", "enforce", "refused", "token_invalid"),
        ("unknown", "warn", "flagged", "unknown_worker"),
        ("unknown", "enforce", "refused", "unknown_worker"),
        ("other pool", "off", "unattested", "pool_not_allowed"),
        ("other pool", "warn", "barred", "pool_not_allowed"),
        ("other pool", "enforce", "refused", "pool_not_allowed"),
        ("revoked", "off", "barred", "worker_revoked"),
        ("revoked", "enforce", "refused", "worker_revoked"),
    ],
)
async def test_standing_decides_who_gets_jobs(scene, case, mode, standing, reason):
    name, token = unique("worker"), WRONG
    if case != "unknown":
        lists = {"allowed_pools": ["elsewhere"]} if case == "other pool" else {}
        right = scene.credential(name, **lists)
        token = {"no token": "", "wrong token": WRONG}.get(case, right)
    if case == "revoked":
        scene.revoke(name)
    scene.flags(worker_attestation=mode)
    worker = await scene.worker(name, token, wait=False)
    seen = await eventually(lambda: scene.seen(name, refused=standing == "refused"))
    assert (seen["standing"], seen["reason"]) == (standing, reason)
    job_id = await scene.stored()
    if standing in ("barred", "refused"):
        await stays(lambda: not worker.jobs, 0.3)
        assert seen["topics"] == []
    else:
        await worker.work()
        assert await scene.outcome(job_id) == ("SUCCEEDED", "")
    (record, *_) = await eventually(lambda: scene.evidence(worker=name, kind="worker.standing"))
    assert (record["detail"]["standing"], record.get("code", "")) == (standing, reason)


@pytest.mark.parametrize("mode", ["off", "warn", "enforce"])
async def test_nothing_in_an_attested_workers_name_counts_without_its_token(scene, mode):
    scene.flags(worker_attestation=mode)
    name = unique("worker")
    real = await scene.worker(name, scene.credential(name), hello={"ready_topics": [scene.topic]})
    job_id = await scene.submit()
    job = await real.take()
    fake = await scene.worker(name, WRONG, {"ready_topics": ["job.x"]}, listen=False, pool="evil")
    await fake.finish(job, "FAILED")
    await fake.send("sys.job.progress", job_id, job_progress={"job_id": job_id, "percent": 5})
    await fake.send("sys.job.cancel", job_id, job_cancel={"job_id": job_id, "requested_by": name})
    await eventually(lambda: scene.seen(name, refused=True))
    await stays(lambda: scene.job(job_id)["state"] == "DISPATCHED")
    seen = scene.seen(name)
    assert (seen["standing"], seen["pool"], seen["topics"]) == (
        "attested",
        scene.pool,
        [scene.topic],
    )
    await real.finish(job)
    assert await scene.outcome(job_id) == ("SUCCEEDED", "")
    assert scene.progress == []


async def test_a_token_inside_the_heartbeat_attests_only_the_heartbeat(scene):
    scene.flags(worker_attestation="enforce")
    name = unique("worker")
    token = scene.credential(name)
    worker = await scene.worker(name, auth_token=token)
    job_id = await scene.submit()
    job, before = await worker.take(), scene.refusals("token_missing")
    await worker.finish(job)
    await eventually(lambda: scene.refusals("token_missing") > before)
    assert scene.job(job_id)["state"] == "DISPATCHED"


async def test_topics_are_those_both_allowed_and_declared(scene):
    scene.flags(worker_attestation="warn")
    a, b, c = (scene.put_topic(name=f"{scene.topic}.{end}") for end in ("in.a", "in.b", "out"))
    name = unique("worker")
    token = scene.credential(name, allowed_topics=[f"{scene.topic}.in.*"])
    worker = await scene.worker(name, token, {"ready_topics": [a, c]}, max_parallel_jobs=5)
    ids = [await scene.stored(topic=topic) for topic in (c, b, a)]
    assert await worker.work() == ids[2]
    assert (scene.seen(name)["topics"], worker.job_ids) == ([a], ids[2:])
    scene.flags(worker_attestation="off")
    assert await worker.work() == ids[0]


async def test_readiness_needs_a_handshake_once_it_is_required(scene):
    scene.flags(worker_readiness_required=True)
    worker = await scene.worker()
    job_id = await scene.stored()
    await eventually(lambda: "not_ready" in scene.job(job_id)["waiting"]["message"])
    await worker.handshake()
    assert await worker.work() == job_id


async def test_a_grandfathered_id_passes_until_it_has_a_credential(scene):
    name = unique("old")
    scene.flags(worker_attestation="enforce", grandfathered=[name])
    await scene.worker(name)
    assert scene.seen(name)["standing"] == "flagged"
    scene.credential(name)
    await eventually(lambda: scene.seen(name, refused=True))


@pytest.mark.parametrize("mode", ["off", "enforce"])
async def test_revocation_stops_dispatch_and_moves_running_jobs(scene, mode):
    scene.flags(worker_attestation=mode)
    prefix = unique("copy")
    token = scene.credential(f"{prefix}-*")
    revoked = await scene.worker(f"{prefix}-1", token, max_parallel_jobs=9)
    running = await scene.submit()
    job = await revoked.take()
    scene.revoke(revoked.id)
    later = await scene.submit()
    await revoked.finish(job)
    other = await scene.worker(f"{prefix}-2", token)
    assert [await other.work(), await other.work()] == [running, later]
    assert (await scene.output(running), revoked.job_ids) == ({"by": other.id}, [running])


async def test_rotation_ends_the_old_token(scene):
    scene.flags(worker_attestation="enforce")
    name = unique("worker")
    worker = await scene.worker(name, scene.credential(name))
    fresh = scene.credential(name)
    await eventually(lambda: scene.seen(name, refused=True).get("reason") == "token_invalid")
    worker.token = fresh
    await eventually(lambda: scene.seen(name).get("standing") == "attested")


async def test_a_hash_from_elsewhere_costs_one_check_even_across_restarts(scene, mesh):
    def hashes():
        (verifier,) = scene.http.get("/status").json()["services"]["verifier"]
        return verifier["counts"].get("hashes", 0)

    scene.flags(worker_attestation="enforce", worker_readiness_required=True)
    name, token, before = unique("imported"), "0123456789abcdef" * 4, hashes()
    record = {"credential_hash": PasswordHasher(parallelism=1).hash(token)}
    record |= {"allowed_pools": [scene.pool], "allowed_topics": [scene.topic]}
    scene.post("/config", {"scope": "system", "scope_id": "workers", "data": {name: record}})
    worker = await scene.worker(name, token, hello={})
    await scene.worker(name, WRONG, listen=False)
    await eventually(lambda: scene.seen(name, refused=True))
    assert hashes() == before + 1
    await asyncio.to_thread(mesh.kill, "verifier")
    await asyncio.to_thread(mesh.wait_healthy)
    job_id = await scene.submit()
    await worker.work()
    assert (await scene.outcome(job_id), hashes()) == (("SUCCEEDED", ""), 0)


async def test_the_sdk_example_works_under_enforcement_and_its_token_shows_nowhere(
    scene, mesh, monkeypatch
):
    scene.flags(worker_attestation="enforce", worker_readiness_required=True)
    topic = scene.put_topic(name="job.greet", pool="default")
    token = scene.credential("greeter-1", allowed_pools=["default"], allowed_topics=[topic])
    monkeypatch.setenv("NATS_URL", scene.logins.nats["worker"])
    monkeypatch.setenv("REDIS_URL", scene.logins.redis["worker"])
    monkeypatch.setenv("CAPWARD_WORKER_TOKEN", token)
    public = []

    async def hear(message):
        public.append(message.data)

    for subject in (subjects.CHANGED, subjects.SNAPSHOT, subjects.OUTCOME):
        await scene.bus.subscribe(subject, cb=hear)
    agent = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sdk_worker.py"))["agent"]
    await agent.start()
    scene.stack.push_async_callback(agent.close)
    job_id = await scene.submit({"name": "Ada"}, topic=topic)
    assert await scene.output(job_id) == {"greeting": "Hello, Ada!"}
    shown = json.dumps([scene.evidence(), scene.seen("greeter-1")]) + mesh.logs() + str(public)
    assert "greeter-1" in shown
    assert token not in shown
    stored = (file for file in (mesh.directory / "data").rglob("*") if file.is_file())
    assert [file.name for file in stored if token.encode() in file.read_bytes()] == []
