"""Tenants' own logins on the way in, and what one's flood costs another."""

import asyncio
import json
import signal
from collections import Counter
from contextlib import contextmanager
from urllib.parse import urlsplit

import nats
import pytest
import redis.asyncio

from capward.mesh.protocol import subjects
from capward.mesh.transport import streams
from capward.wire.packet_pb2 import BusPacket
from tests.support.actors import packet, unique
from tests.support.mesh import eventually

# Checking a long list against this takes longer than a payload's share of a batch.
COSTLY = {"items": {"$ref": "#"}}


class Customer:
    """A stock publisher with a tenant and a key of its own."""

    async def start(self, scene):
        self.name, self.topic, self.codes = unique("tenant"), scene.topic, {}
        scene.post("/tenants", {"name": self.name})
        body = {"name": self.name, "role": "publisher", "tenant": self.name}
        login = f"{self.name}:{scene.post('/keys', body)['key']}"

        def url(operators):
            parts = urlsplit(operators["publisher"])
            return f"{parts.scheme}://{login}@{parts.hostname}:{parts.port}"

        async def on_outcome(message):
            result = BusPacket.FromString(message.data).job_result
            self.codes[result.job_id], self.said = result.error_code, result.error_message

        enter = scene.stack.enter_async_context
        self.bus = await enter(await nats.connect(url(scene.logins.nats)))
        self.store = await enter(redis.asyncio.from_url(url(scene.logins.redis)))
        await self.bus.subscribe("sys.job.result", cb=on_outcome)
        await self.store.set("ctx/shared", b"{}")
        self._http = scene.http
        return self

    def packet(self, job_id, **fields):
        request = {"job_id": job_id, "topic": self.topic, "context_ptr": "redis://ctx/shared"}
        return packet("app", job_request=request | fields)

    async def publish(self, job_id, **fields):
        await self.bus.publish("sys.job.submit", self.packet(job_id, **fields))

    async def flood(self, count, subject="sys.job.submit", data=None, **fields):
        blank = self.packet("#" * 8, **fields)
        for number in range(count):
            await self.bus.publish(subject, data or blank.replace(b"#" * 8, b"%08d" % number))
        for _ in range(2):  # the first ping can pass what is still buffered
            await self.bus.flush(60)

    async def request(self, job_id, payload, **fields):
        item = {"request": {"job_id": job_id, "topic": self.topic} | fields, "payload": payload}
        asked = BusPacket(sender_id="app", trace_id="t", protocol_version=1)
        asked.mesh.submissions.items.add(**item)
        reply = await self.bus.request("capward.job.submit", asked.SerializeToString(), 15)
        return BusPacket.FromString(reply.data).mesh.receipts.items[0]

    async def code(self, job_id):
        await eventually(lambda: job_id in self.codes)
        return self.codes[job_id]

    def job(self, job_id):
        return self._http.get(f"/jobs/{job_id}", params={"tenant": self.name}).json()

    def stored_jobs(self):
        return self._http.get(f"/tenants/{self.name}").json()["usage"]["stored_jobs"]


@pytest.fixture
async def loud(scene):
    return await Customer().start(scene)


@pytest.fixture
async def quiet(scene):
    return await Customer().start(scene)


@contextmanager
def stopped(mesh, service):
    mesh.kill(service, signal.SIGSTOP)
    try:
        yield
    finally:
        mesh.kill(service, signal.SIGCONT)


def waiting(scene, intake="tenant_submissions"):
    return scene.http.get("/status").json()["intakes"].get(intake, {}).get("messages")


async def test_a_claim_on_another_tenant_takes_nothing_of_it(loud, quiet):
    meta = {"idempotency_key": "order-42"}
    await loud.publish("j", tenant_id=quiet.name, meta=meta)
    assert await loud.code("j") == "forbidden"
    first = await quiet.request("j", b'{"a": 1, "b": 2}', meta=meta)
    assert (first.tenant, first.replayed, first.refusal.code) == (quiet.name, False, "")
    repeat = await quiet.request("k", b'{ "b":2,"a":1 }', meta=meta)
    assert (repeat.job_id, repeat.replayed) == ("j", True)
    assert (await quiet.request("l", b"{}", meta=meta)).refusal.code == "idempotency_conflict"
    assert not quiet.codes


async def test_a_pointer_reaches_only_the_logins_own_uploads(scene, loud, quiet):
    await quiet.store.set("secret", b'{"pin": 1}')
    await quiet.publish("j", context_ptr="redis://secret", principal_id="ceo")
    worker = await scene.worker()
    request = (await worker.take()).job_request
    assert (request.tenant_id, request.principal_id) == (quiet.name, f"tenant:{quiet.name}")
    assert request.labels["capward.on_behalf_of"] == "ceo"
    for job_id, pointer in (("a", "redis://secret"), ("b", request.context_ptr)):
        await loud.publish(job_id, context_ptr=pointer)
        assert await loud.code(job_id) == "payload_missing"


async def test_a_repeated_key_is_refused_in_an_input_and_in_a_checked_result(scene, quiet):
    twice = b'{"n": "x", "n": 1}'
    scene.flags(schema_enforcement="off")
    assert (await quiet.request("in", twice)).refusal.code == "payload_not_json"
    scene.flags(schema_enforcement="enforce")
    schema = scene.put_schema({"properties": {"n": {"type": "integer"}}})
    scene.put_topic(output_schema_id=schema, max_retries=0)
    await quiet.publish("out")
    worker = await scene.worker()
    job = await worker.take()
    await worker.store.set("res:out", twice)
    result = {"job_id": "out", "worker_id": worker.id, "status": 5, "result_ptr": "redis://res:out"}
    await worker.send("sys.job.result", job.trace_id, job_result=result)
    assert await quiet.code("out") == "payload_not_json"


async def test_a_refused_upload_is_kept_for_a_retry(scene, quiet):
    topic = f"job.{unique('later')}"
    await quiet.store.set("once", b"[7]")
    await quiet.publish("j", topic=topic, context_ptr="redis://once")
    assert await quiet.code("j") == "unknown_topic"
    await quiet.store.delete("once")
    scene.put_topic(name=topic)
    retried = scene.http.post("/dlq/j/retry", params={"tenant": quiet.name}).json()
    assert quiet.job(retried["job_id"])["context"] == [7]


async def test_a_packet_too_large_for_the_stream_is_refused_aloud(quiet):
    limit = streams.TENANT_SUBMISSIONS.packet_bytes
    for job_id, size in (("fits", limit - 1), ("over", limit + 10)):
        room = size - len(quiet.packet(job_id, adapter_id="x" * 200)) + 200
        await quiet.publish(job_id, adapter_id="x" * room)
    assert await quiet.code("over") == "packet_too_large"
    assert await eventually(lambda: quiet.job("fits").get("state")) == "PENDING"


async def test_a_flood_of_slow_payloads_is_overtaken(scene, loud, quiet):
    slow = scene.put_topic(name=f"job.{unique('slow')}", input_schema_id=scene.put_schema(COSTLY))
    await loud.store.set("long", json.dumps([[]] * 100_000))
    await loud.flood(4000, topic=slow, context_ptr="redis://long")
    await eventually(lambda: (waiting(scene) or 0) > 3000)
    await quiet.publish("published")
    assert not (await quiet.request("requested", b"{}")).refusal.code
    await eventually(lambda: quiet.job("published").get("state"))
    assert loud.stored_jobs() < 1000
    assert scene.http.delete(f"/tenants/{loud.name}").is_success
    await eventually(lambda: waiting(scene) == 0, 30)
    await eventually(lambda: loud.name not in scene.http.get("/tenants").text, 30)


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_a_flood_fills_only_its_own_share_and_is_shed_aloud(scene, mesh, loud, quiet):
    loud.topic = scene.put_topic(name=f"job.{unique('flood')}")
    with stopped(mesh, "validator"):
        await loud.flood(200, data=bytes(1_000_000))
        await loud.flood(streams.ACCOUNT_PACKETS + 1000)
        await quiet.flood(50)
        operators = await scene.submit()
        await eventually(lambda: waiting(scene) == streams.ACCOUNT_PACKETS + 50, 60)
    await eventually(lambda: quiet.stored_jobs() == 50 and scene.job(operators).get("state"))
    assert len(loud.codes) + loud.stored_jobs() < streams.ACCOUNT_PACKETS / 2
    await eventually(lambda: waiting(scene) == 0, 300)
    await eventually(lambda: len(loud.codes) + loud.stored_jobs() == streams.ACCOUNT_PACKETS)
    assert Counter(loud.codes.values()).keys() == {"quota_exceeded"}
    assert "waiting_jobs" in loud.said
    assert loud.stored_jobs() >= 100_000
    assert not quiet.codes


@pytest.mark.slow
async def test_floods_of_cancels_and_garbage_cost_no_other_cancel(scene, mesh, loud, quiet):
    await quiet.request("j", b"{}")
    cancel = packet("app", job_cancel={"job_id": "j"})
    with stopped(mesh, "verifier"):
        await loud.flood(streams.ACCOUNT_PACKETS + 1000, "sys.job.cancel", b"garbage")
        await loud.bus.publish("sys.job.cancel", cancel)
        await quiet.bus.publish("sys.job.cancel", cancel)
        await eventually(lambda: waiting(scene, "tenant_cancels") == streams.ACCOUNT_PACKETS + 1)
    assert await quiet.code("j") == "cancelled"
    await eventually(lambda: waiting(scene, "tenant_cancels") == 0, 90)


@pytest.mark.slow
async def test_a_flood_of_requests_costs_no_other_request(loud, quiet):
    blank, inbox = loud.packet("#" * 8), loud.bus.new_inbox()

    async def flood():
        for number in range(30_000):
            data = blank.replace(b"#" * 8, b"%08d" % number)
            await loud.bus.publish(subjects.SUBMIT_REQUEST, data, inbox)
            if not number % 1000:
                await loud.bus.flush(30)

    flooding, sent = asyncio.create_task(flood()), 0
    while sent < 10 or not flooding.done():
        assert not (await quiet.request(f"j{sent}", b"{}")).refusal.code
        sent += 1
    await flooding
    assert quiet.stored_jobs() == sent
