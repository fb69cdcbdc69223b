"""Publishers and workers that speak raw CAP through the SDK's own message classes."""

import asyncio
import json
import time
import uuid
from collections import defaultdict
from contextlib import AsyncExitStack, suppress

import nats
from cap.pb.cordum.agent.v1.buspacket_pb2 import BusPacket
from cap.validate import validate_bus_packet
from redis.exceptions import ResponseError

from capward.mesh.connect import redis_client
from capward.mesh.protocol.packets import STATE_OF, STATUS_OF
from tests.support.mesh import eventually


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


def packet(sender, trace_id="trace", **fields):
    made = BusPacket(**{"sender_id": sender, "trace_id": trace_id, "protocol_version": 1} | fields)
    made.created_at.GetCurrentTime()
    return made.SerializeToString()


async def stays(predicate, seconds=0.5):
    """Check that something does not happen, for long enough that it would have."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert predicate()
        await asyncio.sleep(0.02)


async def _ignore(_):
    pass


class Scene:
    """One test's actors on a mesh, with a topic and a pool of its own."""

    def __init__(self, mesh):
        self.mesh = mesh
        self.http = mesh.http
        self.logins = mesh.connection
        self.pool = unique("pool")
        self.topic = f"job.{unique('test')}"
        self.outcomes = defaultdict(list)
        self.progress = []
        self.stack = AsyncExitStack()

    async def __aenter__(self):
        self.bus = await self.connect("publisher")
        self.store = await self.redis("publisher")

        async def on_outcome(message):
            received = BusPacket.FromString(message.data)
            self.outcomes[received.job_result.job_id].append(received)

        async def on_progress(message):
            self.progress.append(BusPacket.FromString(message.data))

        await self.bus.subscribe("sys.job.result", cb=on_outcome)
        await self.bus.subscribe("sys.job.progress", cb=on_progress)
        self.put_topic()
        return self

    async def __aexit__(self, *_):
        await self.stack.aclose()

    async def connect(self, role, **options):
        bus = await nats.connect(
            self.logins.nats[role].split(","),
            **options,
            error_cb=_ignore,
            reconnect_time_wait=0.1,
            max_reconnect_attempts=-1,
        )

        async def close():
            with suppress(OSError):
                await bus.close()

        self.stack.push_async_callback(close)
        return bus

    async def redis(self, role):
        return await self.stack.enter_async_context(redis_client.connect(self.logins.redis[role]))

    def post(self, path, body=None):
        response = self.http.post(path, json=body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def put_topic(self, **fields):
        return self.post("/topics", {"name": self.topic, "pool": self.pool} | fields)["name"]

    def put_schema(self, schema):
        schema_id = unique("test/schema")
        self.post("/schemas", {"id": schema_id, "schema": schema})
        return schema_id

    def flags(self, **flags):
        self.post("/config", {"boundary_hardening": flags})

    def credential(self, worker_id, **lists):
        body = {
            "worker_id": worker_id,
            "allowed_pools": [self.pool],
            "allowed_topics": [self.topic],
        }
        return self.post("/workers/credentials", body | lists)["token"]

    def revoke(self, worker_id):
        assert self.http.delete(f"/workers/credentials/{worker_id}").status_code == 204

    def job(self, job_id):
        return self.http.get(f"/jobs/{job_id}").json()

    def seen(self, worker_id, refused=False):
        response = self.http.get(f"/workers/{worker_id}", params={"refused": refused})
        return response.json() if response.is_success else {}

    def evidence(self, **filters):
        return self.http.get("/evidence", params={"limit": 1000} | filters).json()["items"][::-1]

    def refusals(self, code):
        return self.http.get("/status").json()["refusals"].get(code, 0)

    async def submit(self, payload=None, job_id=None, raw=None, envelope=None, **request):
        job_id = job_id or unique("job")
        await self.store.set(f"ctx:{job_id}", json.dumps(payload or {}) if raw is None else raw)
        request = {
            "job_id": job_id,
            "topic": self.topic,
            "context_ptr": f"redis://ctx:{job_id}",
        } | request
        data = packet("publisher", f"trace-{job_id}", job_request=request, **(envelope or {}))
        await self.bus.publish("sys.job.submit", data)
        return job_id

    async def stored(self, *args, **request):
        job_id = await self.submit(*args, **request)
        await eventually(lambda: self.job(job_id).get("state"))
        return job_id

    async def cancel(self, job_id):
        cancel = {"job_id": job_id, "requested_by": "publisher", "reason": "not needed"}
        await self.bus.publish("sys.job.cancel", packet("publisher", job_cancel=cancel))

    async def outcome(self, job_id, seconds=15):
        """The state and error code. Every outcome must pass the SDK's own validation."""
        first = (await eventually(lambda: self.outcomes[job_id], seconds))[0]
        assert validate_bus_packet(first) == []
        assert not first.auth_token
        return STATE_OF[first.job_result.status], first.job_result.error_code

    async def output(self, job_id):
        await self.outcome(job_id)
        pointer = self.outcomes[job_id][0].job_result.result_ptr
        return json.loads(await self.store.get(pointer.removeprefix("redis://")))

    async def worker(self, worker_id=None, token="", hello=None, wait=True, listen=True, **beat):
        """A worker that does nothing with its jobs until the test says so."""
        worker = Puppet(worker_id or unique("worker"), token, {"pool": self.pool} | beat)
        await worker.start(self, hello, listen)
        if wait:
            await eventually(lambda: self.seen(worker.id).get("online"))
        return worker


class Puppet:
    def __init__(self, worker_id, token, beat):
        self.id = worker_id
        self.token = token
        self.beat = beat
        self.silent = False
        self.jobs = []  # every packet that it got
        self.running = []
        self._taken = 0

    async def start(self, scene, hello, listen):
        self.bus, self.store = await scene.connect("worker"), await scene.redis("worker")
        if listen:
            await self.listen()
        if hello is not None:
            await self.handshake(**hello)
            await asyncio.sleep(0.1)
        scene.stack.callback(asyncio.create_task(self._beat()).cancel)

    async def listen(self):
        async def receive(message):
            self.jobs.append(BusPacket.FromString(message.data))
            self.running.append(self.jobs[-1])

        await self.bus.subscribe(f"worker.{self.id}.jobs", cb=receive)

    async def send(self, subject, trace_id="trace", **fields):
        await self.bus.publish(
            subject, packet(self.id, trace_id, **{"auth_token": self.token} | fields)
        )

    async def handshake(self, **fields):
        said = {"component_id": self.id, "role": 3, "supported_versions": [1]} | fields
        await self.send("sys.handshake", handshake=said)

    async def _beat(self):
        while True:
            if not self.silent and self.bus.is_connected:
                said = {"worker_id": self.id, "active_jobs": len(self.running)} | self.beat
                await self.send("sys.heartbeat", heartbeat=said)
            await asyncio.sleep(0.1)

    @property
    def job_ids(self):
        return [each.job_request.job_id for each in self.jobs]

    async def take(self, seconds=15):
        await eventually(lambda: len(self.jobs) > self._taken, seconds)
        self._taken += 1
        return self.jobs[self._taken - 1]

    async def finish(self, job, status="SUCCEEDED", output=None, envelope=None, **fields):
        job_id = job.job_request.job_id
        if status == "SUCCEEDED":
            with suppress(ResponseError):  # the attempt is closed, or is another worker's
                await self.store.set(f"res:{job_id}", json.dumps(output or {"by": self.id}))
            fields.setdefault("result_ptr", f"redis://res:{job_id}")
        fields.setdefault("execution_ms", 1)  # an SDK that could not read the input says 0
        result = {"job_id": job_id, "worker_id": self.id, "status": STATUS_OF[status]} | fields
        await self.send("sys.job.result", job.trace_id, job_result=result, **(envelope or {}))
        if job in self.running:
            self.running.remove(job)

    async def work(self, **how):
        """Finish the next job, and return its id."""
        job = await self.take()
        await self.finish(job, **how)
        return job.job_request.job_id
