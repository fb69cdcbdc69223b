"""One slow result, large refusal, removed topic or wrong clock holds up nothing else."""

import asyncio
import signal

import pytest
from redis import Redis

from capward.client import Client
from capward.mesh.protocol import packets, payloads
from capward.mesh.transport.intake import PULL_SECONDS
from capward.wire.packet_pb2 import BusPacket
from tests.support.actors import Scene, stays, unique
from tests.support.mesh import eventually

AHEAD = """
import sys, time
if sys.orig_argv[-1] == "capward_dispatcher":
    seconds, nanoseconds = time.time, time.time_ns
    time.time, time.time_ns = lambda: seconds() + 3600, lambda: nanoseconds() + 3600 * 10**9
"""


def other_topic(scene, **fields):
    return scene.post("/topics", {"name": f"job.{unique('other')}", "pool": scene.pool} | fields)[
        "name"
    ]


@pytest.mark.parametrize("dispatcher", ["stays", pytest.param("dies", marks=pytest.mark.slow)])
async def test_only_results_with_an_output_schema_wait_for_the_validator(scene, mesh, dispatcher):
    scene.flags(schema_enforcement="enforce")
    schema = scene.put_schema({"type": "object", "required": ["n"]})
    scene.put_topic(output_schema_id=schema, timeout_seconds=2, max_retries=0)
    plain, brief = other_topic(scene), other_topic(scene, timeout_seconds=3, max_retries=0)
    worker = await scene.worker(max_parallel_jobs=4)
    ids = [await scene.submit(topic=t) for t in (scene.topic, scene.topic, plain, brief)]
    jobs = {job.job_request.job_id: job for job in [await worker.take() for _ in ids]}
    valid, invalid, unchecked, unanswered = ids
    mesh.kill("validator", signal.SIGSTOP)
    try:
        await worker.finish(jobs[valid], output={"n": 1})
        await worker.finish(jobs[invalid])
        await worker.finish(jobs[unchecked])
        assert await scene.outcome(unchecked) == ("SUCCEEDED", "")
        if dispatcher == "dies":
            await asyncio.to_thread(mesh.kill, "dispatcher")
        assert await scene.outcome(unanswered, 30) == ("TIMEOUT", "timeout")
        assert [scene.job(each)["state"] for each in (valid, invalid)] == ["RUNNING"] * 2
        assert "validator" in mesh.cli("explain", "job", valid).stdout
    finally:
        mesh.kill("validator", signal.SIGCONT)
    assert await scene.output(valid) == {"n": 1}
    assert await scene.outcome(invalid) == ("FAILED", "schema_validation_failed")


async def test_a_job_does_not_wait_until_a_removed_topic_is_emptied(scene):
    gone = scene.post("/topics", {"name": f"job.{unique('gone')}", "pool": "nobody"})["name"]
    worker = await scene.worker()
    async with Client(scene.logins.nats["publisher"], scene.logins.redis["publisher"]) as client:
        waiting = await client.submit_many(gone, range(10_000))
    assert scene.http.delete(f"/topics/{gone}").is_success
    job_id = await scene.submit()
    assert await worker.work() == job_id
    assert await scene.outcome(waiting[-1].id, 60) == ("DENIED", "unknown_topic")
    (sent,) = scene.evidence(job=job_id, kind="job.dispatch")
    assert sent["index"] < scene.evidence(job=waiting[-1].id, kind="job.outcome")[0]["index"]


async def test_a_job_that_is_refused_for_lack_of_room_leaves_no_payload(new_mesh):
    small = new_mesh(env={"CAPWARD_MAX_WAITING": 1})
    large = "x" * 200_000
    async with Scene(small) as scene:
        once = {"topic": scene.topic, "idempotency_key": "once"}
        scene.post("/jobs", once | {"payload": 1})
        assert scene.http.post("/jobs", json=once | {"payload": large}).json()["status"] == 409
        async with Client(
            scene.logins.nats["publisher"], scene.logins.redis["publisher"]
        ) as client:
            refused = await client.submit_many(scene.topic, [large[:50_000], large])
        assert [each.code for each in refused] == ["overloaded"] * 2
        assert (
            scene.http.post("/jobs", json={"topic": scene.topic, "payload": large}).status_code
            == 429
        )
        published = await scene.submit([large])
        assert await scene.outcome(published) == ("DENIED", "overloaded")
        with Redis.from_url(small.service_env("dispatcher")["CAPWARD_REDIS_URL"]) as redis:
            keys = [*redis.scan_iter("upload:value:*"), *redis.scan_iter("input:*")]
            own = redis.get(payloads.upload_key("", f"ctx:{published}"))
            assert [key for key in keys if redis.strlen(key) > 1000] == [own]
        worker = await scene.worker()
        await scene.outcome(await worker.work())
        again = scene.post(f"/dlq/{published}/retry")["job_id"]  # from the publisher's own key
        assert await worker.work() == again


@pytest.mark.slow
async def test_a_dispatcher_whose_clock_is_ahead_neither_stops_nor_hastens_timeouts(
    new_mesh, tmp_path
):
    wrong = tmp_path / "sitecustomize.py"
    wrong.write_text(AHEAD)
    mesh = new_mesh(env={"PYTHONPATH": tmp_path})
    async with Scene(mesh) as scene:
        scene.put_topic(timeout_seconds=3, max_retries=0)
        worker = await scene.worker(max_parallel_jobs=9)
        for _ in ("ahead", "right"):
            job_id = await scene.submit(budget={"deadline_ms": 600_000})
            await worker.take()
            await stays(lambda job_id=job_id: not scene.outcomes[job_id], 1)
            wrong.write_text("")
            await asyncio.to_thread(mesh.kill, "dispatcher")
            assert await scene.outcome(job_id, 30) == ("TIMEOUT", "timeout")
            await eventually(lambda: scene.seen(worker.id).get("online"))


# Each string takes some milliseconds, and together they use up the second that a payload may take.
COSTLY = {"items": {"not": {"pattern": r"^(a|aa)+\1$"}}}
SLOW = ["a" * 20 + "!"] * 2000


async def test_a_payload_that_is_slow_to_validate_holds_up_no_other(scene, mesh):
    scene.flags(schema_enforcement="enforce")
    costly = other_topic(scene, input_schema_id=scene.put_schema(COSTLY))
    worker = await scene.worker()
    mesh.kill("validator", signal.SIGSTOP)  # so that they share a batch
    try:
        slow, valid = [await scene.submit(each, topic=costly) for each in (SLOW, ["b"])]
        quick = await scene.submit()
        await scene.bus.flush()
    finally:
        mesh.kill("validator", signal.SIGCONT)
    assert await scene.outcome(slow) == ("DENIED", "schema_validation_failed")
    assert {await worker.work(), await worker.work()} == {quick, valid}
    for other in (quick, valid):
        assert scene.evidence(job=other)[0]["index"] < scene.evidence(job=slow)[0]["index"]
    async with Client(scene.logins.nats["publisher"], scene.logins.redis["publisher"]) as client:
        before, refused, after = await client.submit_many(costly, [[], SLOW, ["b"]])
    assert refused.violations[0].rule == "cost"
    assert {await worker.work(), await worker.work()} == {before.id, after.id}


async def test_a_result_that_is_slow_to_validate_holds_up_no_other(scene):
    scene.flags(schema_enforcement="enforce")
    scene.put_topic(output_schema_id=scene.put_schema(COSTLY))
    worker = await scene.worker(max_parallel_jobs=2)
    slow = await scene.submit()
    first = await worker.take()
    quick = await scene.submit()
    second = await worker.take()
    await worker.finish(first, output=SLOW)
    await worker.finish(second, output=["b"])
    assert await scene.outcome(slow) == ("FAILED", "schema_validation_failed")
    assert await scene.output(quick) == ["b"]
    assert scene.evidence(job=quick)[-1]["index"] < scene.evidence(job=slow)[-1]["index"]


async def test_a_bad_result_does_not_drop_those_in_the_same_packet(scene):
    worker = await scene.worker()
    job_id = await scene.submit()
    job = await worker.take()
    bad = {"job_id": "no id", "worker_id": worker.id, "status": "JOB_STATUS_FAILED"}
    good = bad | {
        "job_id": job_id,
        "dispatch": {"dispatch_id": job.job_request.dispatch.dispatch_id},
    }
    packet = packets.envelope(worker.id, job.trace_id)
    packet.MergeFrom(BusPacket(job_result=bad, mesh={"results": {"items": [good]}}))
    await worker.bus.publish("sys.job.result", packet.SerializeToString())
    assert await scene.outcome(job_id) == ("FAILED", "worker_failed")
    await eventually(lambda: scene.refusals("invalid_id"))


@pytest.mark.slow
async def test_a_flood_of_plain_publishes_costs_another_topic_no_job(new_mesh):
    small = new_mesh(env={"CAPWARD_MAX_INTAKE": 20})
    async with Scene(small) as scene:
        other = other_topic(scene)
        small.kill("validator", signal.SIGSTOP)
        try:
            await asyncio.sleep(PULL_SECONDS + 0.5)  # so that they wait in the stream
            flood = [await scene.submit() for _ in range(100)]
            lone = await scene.submit(topic=other)
            flood += [await scene.submit() for _ in range(500)]
            await scene.bus.flush()
        finally:
            small.kill("validator", signal.SIGCONT)
        assert await scene.outcome(flood[100], 30) == ("DENIED", "overloaded")
        await eventually(lambda: scene.job(lone).get("state"))
        assert scene.job(lone)["state"] == "PENDING"
