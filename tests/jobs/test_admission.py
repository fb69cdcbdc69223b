"""What gets in from the bus, and what bad input costs."""

import json

import pytest
from redis.exceptions import ResponseError

from capward.mesh.protocol import packets, subjects
from capward.mesh.protocol.limits import REQUEST_BYTES
from capward.wire.packet_pb2 import BusPacket
from tests.support.actors import packet, stays, unique
from tests.support.mesh import eventually

PERSON = {"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}}}


async def test_a_job_is_recorded_before_each_act_and_keeps_its_fields(scene):
    worker = await scene.worker()
    job_id = await scene.submit({"a": "s3cret-value"}, labels={"k": "v"}, tenant_id="acme")
    job = await worker.take()
    assert job.trace_id == f"trace-{job_id}"
    assert [r["kind"] for r in scene.evidence(job=job_id)] == ["job.admitted", "job.dispatch"]
    assert (job.job_request.labels["k"], job.job_request.tenant_id) == ("v", "acme")
    await worker.finish(job, output={"b": 2})
    assert await scene.outcome(job_id) == ("SUCCEEDED", "")
    assert scene.outcomes[job_id][0].trace_id == f"trace-{job_id}"
    assert await scene.output(job_id) == {"b": 2}
    records = scene.evidence(job=job_id)
    assert {record["tenant"] for record in records} == {"acme"}
    assert (records[-1]["kind"], records[-1]["worker"]) == ("job.outcome", worker.id)
    assert "s3cret-value" not in json.dumps(records)


async def test_the_worker_reads_what_was_judged_and_the_publisher_what_was_returned(scene):
    job_id = await scene.stored({"name": "Ada"})
    await scene.store.set(f"ctx:{job_id}", '{"name": 666}')
    worker = await scene.worker()
    job = await worker.take()
    key = job.job_request.context_ptr.removeprefix("redis://")
    assert json.loads(await worker.store.get(key)) == {"name": "Ada"}
    await worker.finish(job, output={"first": True})
    await scene.outcome(job_id)
    with pytest.raises(ResponseError, match="stale_attempt"):
        await worker.store.set(f"res:{job_id}", "null")
    assert await scene.output(job_id) == {"first": True}


@pytest.mark.parametrize(
    ("how", "code"),
    [
        ({"topic": "job.nobody.knows"}, "unknown_topic"),
        ({"topic": "job.*\r\n>"}, "unknown_topic"),
        ({"topic": ""}, "missing_id"),
        ({"context_ptr": "redis://cfg:system:workers"}, "payload_missing"),
        ({"context_ptr": "file:///etc/passwd"}, "invalid_pointer"),
        ({"context_ptr": ""}, "invalid_pointer"),
        ({"context_ptr": "redis://ctx:absent"}, "payload_missing"),
        ({"raw": b"not json"}, "payload_not_json"),
        ({"raw": b""}, "payload_not_json"),
        ({"raw": b'"\xff"'}, "payload_not_json"),
        ({"raw": b"NaN"}, "payload_not_json"),
        ({"raw": b"[" * 101 + b"]" * 101}, "payload_too_deep"),
        ({"raw": b"[" * 100_000}, "payload_too_deep"),
        ({"envelope": {"protocol_version": 2}}, "unsupported_version"),
        ({"envelope": {"sender_id": ""}}, "missing_id"),
        ({"priority": 9}, "invalid_request"),
        ({"budget": {"deadline_ms": -1}}, "invalid_request"),
        ({"meta": {"requires": ["a\nb"]}}, "invalid_request"),
        ({"labels": {str(n): "" for n in range(1001)}}, "invalid_request"),
        ({"labels": {"big": "x" * (1024 * 1024 - 2000)}}, "packet_too_large"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
async def test_a_bad_job_is_refused_with_a_code_and_its_neighbours_run(scene, how, code):
    worker = await scene.worker(max_parallel_jobs=5)
    ids = [await scene.submit(), await scene.submit(**how), await scene.submit()]
    assert await scene.outcome(ids[1]) == ("DENIED", code)
    assert [await worker.work(), await worker.work()] == ids[::2]
    assert [(r["kind"], r["code"]) for r in scene.evidence(job=ids[1])] == [("job.refused", code)]
    letter = scene.http.get("/dlq").json()[0]
    assert (letter["job_id"], letter["reason_code"]) == (ids[1], code)
    assert scene.job(ids[1])["error_code"] == code


async def test_payloads_at_the_limits_are_admitted(scene):
    for raw in (b"[" * 100 + b"]" * 100, b" " * (2 * 1024 * 1024 - 1) + b"1"):
        assert scene.job(await scene.stored(raw=raw))["state"] == "PENDING"


async def test_junk_is_counted_and_stops_nothing(scene):
    worker = await scene.worker()
    before = scene.http.get("/status").json()["refusals"]
    pids = scene.mesh.connection.pids
    for subject in (subjects.SUBMIT, subjects.CANCEL):
        await scene.bus.publish(subject, b"\xff\xfegarbage")
    await scene.bus.publish(subjects.SUBMIT, packet("p", job_request={"topic": scene.topic}))
    await scene.bus.publish(subjects.SUBMIT, packet("p", job_request={"job_id": "a b"}))
    for subject in ("sys.heartbeat", "sys.handshake", "sys.job.result", "sys.job.progress"):
        await worker.bus.publish(subject, b"\xff\xfegarbage")
    for beat in ({"cpu_load": float("nan")}, {"memory_load": float("inf")}, {"active_jobs": -1}):
        await worker.send("sys.heartbeat", heartbeat={"worker_id": worker.id} | beat)
    await worker.send("sys.heartbeat", heartbeat={"worker_id": "somebody-else"})
    await worker.send("sys.heartbeat", heartbeat={"worker_id": worker.id}, protocol_version=7)
    await worker.handshake(supported_versions=[2])
    await worker.bus.publish("sys.heartbeat", packet("a.>", heartbeat={"worker_id": "a.>"}))
    await worker.send("sys.heartbeat", heartbeat={"worker_id": worker.id, "region": "x" * 20_000})
    wanted = {"malformed_packet": 6, "missing_id": 1, "invalid_id": 2, "invalid_load": 3}
    wanted |= {"sender_mismatch": 1, "unsupported_version": 2, "packet_too_large": 1}

    def counted():
        now = scene.http.get("/status").json()["refusals"]
        return {code: now.get(code, 0) - before.get(code, 0) for code in wanted} == wanted

    await eventually(counted)
    job_id = await scene.submit()
    assert await worker.work() == job_id
    assert scene.mesh.connection.pids == pids
    await eventually(
        lambda: any("invalid_load" in r["detail"] for r in scene.evidence(kind="refusals"))
    )


@pytest.mark.parametrize(
    ("mode", "state", "recorded"),
    [
        ("off", "PENDING", None),
        ("warn", "PENDING", "schema_validation_failed"),
        ("enforce", "DENIED", "schema_validation_failed"),
    ],
)
async def test_the_mode_decides_what_follows_a_bad_payload(scene, mode, state, recorded):
    scene.put_topic(input_schema_id=scene.put_schema(PERSON))
    scene.flags(schema_enforcement=mode)
    job_id = await scene.stored({"name": 7})
    job = scene.job(job_id)
    assert (job["state"], scene.evidence(job=job_id)[0].get("code")) == (state, recorded)
    if mode != "off":
        (violation,) = job.get("violations") or job["warnings"][0]["violations"]
        assert (violation["path"], violation["rule"]) == ("/name", "type")


async def test_a_context_member_is_not_unwrapped_on_the_bus(scene):
    scene.put_topic(input_schema_id=scene.put_schema(PERSON))
    scene.flags(schema_enforcement="enforce")
    job_id = await scene.submit({"context": {"name": "Ada"}, "name": 7})
    assert await scene.outcome(job_id) == ("DENIED", "schema_validation_failed")


async def test_a_replaced_schema_judges_the_next_job(scene):
    schema_id = scene.put_schema(PERSON)
    scene.put_topic(input_schema_id=schema_id)
    scene.flags(schema_enforcement="enforce")
    assert scene.job(await scene.stored({"name": 7}))["state"] == "DENIED"
    scene.post("/schemas", {"id": schema_id, "schema": {"type": "object"}})
    job_id = await scene.stored({"name": 7})
    digest = scene.http.get(f"/schemas/{schema_id}").json()["digest"]
    assert scene.evidence(job=job_id, kind="job.admitted")[0]["detail"]["schema"] == digest


@pytest.mark.parametrize(
    ("mode", "output", "outcome"),
    [
        ("enforce", {"name": "Ada"}, ("SUCCEEDED", "")),
        ("enforce", {"name": 7}, ("FAILED", "schema_validation_failed")),
        ("warn", {"name": 7}, ("SUCCEEDED", "")),
    ],
)
async def test_output_is_validated(scene, mode, output, outcome):
    scene.put_topic(output_schema_id=scene.put_schema(PERSON))
    scene.flags(schema_enforcement=mode)
    worker = await scene.worker()
    job_id = await scene.submit()
    await worker.work(output=output)
    assert await scene.outcome(job_id) == outcome
    job = scene.job(job_id)
    assert job.get("result") == (output if outcome[0] == "SUCCEEDED" else None)
    assert bool(job.get("warnings")) == (mode == "warn")
    assert bool(job.get("violations")) == (outcome[0] == "FAILED")


async def test_a_result_may_point_only_at_its_own_key(scene):
    worker = await scene.worker()
    job_id = await scene.submit()
    await worker.work(result_ptr="redis://cfg:system:workers")
    assert await scene.outcome(job_id) == ("FAILED", "invalid_pointer")
    assert "result" not in scene.job(job_id)


async def test_the_pointers_of_caps_own_examples_work(scene):
    worker, job_id = await scene.worker(), unique("job")
    await scene.store.set(f"ctx/{job_id}", '{"n": 1}')
    await scene.submit(job_id=job_id, context_ptr=f"redis://ctx/{job_id}")
    job = await worker.take()
    key = job.job_request.context_ptr.removeprefix("redis://")
    await worker.store.set(f"res/{job_id}", await worker.store.get(key))
    result = {"job_id": job_id, "worker_id": worker.id, "status": "JOB_STATUS_SUCCEEDED"}
    result["result_ptr"] = f"redis://res/{job_id}"
    await worker.send("sys.job.result", job.trace_id, job_result=result)
    assert await scene.output(job_id) == {"n": 1}


async def test_a_deprecated_topic_warns_and_is_recorded(scene):
    scene.put_topic(status="deprecated")
    accepted = scene.post("/jobs", {"topic": scene.topic, "payload": {}})
    assert [warning["code"] for warning in accepted["warnings"]] == ["topic_deprecated"]
    assert scene.evidence(job=accepted["job_id"])[0]["code"] == "topic_deprecated"
    assert await (await scene.worker()).work() == accepted["job_id"]


async def test_disabling_a_topic_turns_its_waiting_jobs_into_dead_letters(scene):
    job_id = await scene.stored()
    scene.put_topic(status="disabled")
    assert await scene.outcome(job_id) == ("DENIED", "topic_disabled")


async def test_the_same_request_again_repeats_its_outcome_and_another_is_refused(scene):
    worker = await scene.worker()
    job_id = await scene.submit({"n": 1})
    await worker.work()
    await scene.outcome(job_id)
    await scene.submit({"n": 1}, job_id)
    await eventually(lambda: len(scene.outcomes[job_id]) == 2)
    assert scene.outcomes[job_id][0] == scene.outcomes[job_id][1]
    before = scene.refusals("duplicate_job_id")
    for payload, more in (({"n": 2}, {}), ({"n": 1}, {"priority": 3})):
        await scene.submit(payload, job_id, **more)
        before += 1
        await eventually(lambda wanted=before: scene.refusals("duplicate_job_id") == wanted)
    assert (len(scene.outcomes[job_id]), worker.job_ids) == (2, [job_id])
    assert [r["code"] for r in scene.evidence(job=job_id, kind="job.refused")] == [
        "duplicate_job_id"
    ]


async def test_an_idempotency_key_runs_one_job_for_each_tenant(scene):
    key = {"idempotency_key": unique("key")}
    first = await scene.stored(meta=key)
    again = await scene.submit(meta=key)
    assert await scene.outcome(again) == ("DENIED", "duplicate_idempotency_key")
    assert first in scene.outcomes[again][0].job_result.error_message
    assert scene.post("/jobs", {"topic": scene.topic, "payload": {}} | key)["job_id"] == first
    assert scene.job(await scene.stored(meta=key, tenant_id="other"))["state"] == "PENDING"


async def test_a_cancel_that_overtakes_its_job_still_counts(scene):
    worker, job_id = await scene.worker(), unique("job")
    marker = await scene.stored(topic=scene.put_topic(name=f"{scene.topic}.idle", pool="nobody"))
    await scene.cancel(job_id)
    await scene.cancel(marker)
    await scene.outcome(marker)
    await scene.submit(job_id=job_id)
    assert await scene.outcome(job_id) == ("CANCELLED", "cancelled")
    await stays(lambda: not worker.jobs, 0.2)


async def test_a_request_is_answered_once_the_job_is_stored(scene):
    job_id = unique("job")
    await scene.store.set(f"ctx:{job_id}", "{}")
    request = {"job_id": job_id, "topic": scene.topic, "context_ptr": f"redis://ctx:{job_id}"}

    async def ask(data):
        return BusPacket.FromString(
            (await scene.bus.request(subjects.SUBMIT_REQUEST, data, 10)).data
        )

    reply = await ask(packet("p", job_request=request))
    assert packets.STATE_OF[reply.job_result.status] == scene.job(job_id)["state"] == "PENDING"
    reply = await ask(packet("p", job_request=request | {"topic": "job.other"}))
    assert reply.job_result.error_code == "duplicate_job_id"
    assert (await ask(b"\xff")).mesh.refusal.code == "malformed_packet"


async def test_no_job_id_reaches_another_jobs_sealed_output(scene):
    checked = scene.put_topic(name=f"{scene.topic}.c", output_schema_id=scene.put_schema(PERSON))
    worker = await scene.worker()
    first = await scene.submit(topic=checked)
    await worker.work(output={"name": "Ada"})
    await scene.outcome(first)
    second = await scene.submit(
        job_id=scene.job(first)["result_ptr"].removeprefix("redis://output:")
    )
    await worker.work(output={"name": 666})
    assert [await scene.output(each) for each in (second, first)] == [
        {"name": 666},
        {"name": "Ada"},
    ]


async def test_the_largest_request_can_still_be_dispatched(scene):
    worker, job_id = await scene.worker(unique("w") + "\U0001f600" * 100), "\U0001f600" * 250
    await scene.submit(job_id=job_id, labels={"big": "x" * (REQUEST_BYTES - 2200)})
    assert await worker.work() == job_id
    assert await scene.outcome(job_id) == ("SUCCEEDED", "")
