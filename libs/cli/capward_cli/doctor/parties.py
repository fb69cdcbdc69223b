"""The throw-away tenants and workers, which use the mesh as a stock publisher or worker does."""

import asyncio
import json
import secrets
from functools import partial
from typing import Any, Final

import msgspec

from capward.mesh.protocol import packets, payloads, subjects
from capward.wire import cap_pb2
from capward.wire.mesh_pb2 import Pieces, Receipt
from capward.wire.packet_pb2 import BusPacket
from capward_cli.doctor.findings import UncheckedError, until
from capward_cli.doctor.gateway import Gateway
from capward_cli.doctor.probes import Connections
from capward_cli.doctor.targets import Target, with_login
from capward_cli.doctor.throwaways import PREFIX, Throwaways, key_name, topic_of

TEXT: Final = "the doctor's own"  # in every payload and result, to be looked for in answers
PAYLOAD: Final = {"text": TEXT}
BYTES: Final = json.dumps(PAYLOAD).encode()


def new_id() -> str:
    return f"doctor-{secrets.token_hex(8)}"


def new_packet(sender: str = PREFIX, **fields: Any) -> BusPacket:
    packet = packets.envelope(sender, new_id())
    packet.MergeFrom(BusPacket(**fields))
    return packet


def with_logins(target: Target, made: Throwaways) -> Target:
    """Add the parties `tenant-N` and `worker-N`. The first worker stands in for a missing one."""
    added = {}
    for server, urls in (("nats", target.nats), ("redis", target.redis)):
        own = {}
        if url := urls.get("publisher"):
            for number, tenant in enumerate(made.tenants, 1):
                name = key_name(tenant, "publisher")
                own[f"tenant-{number}"] = with_login(url, name, made.keys[name])
        if url := urls.get("worker"):
            for number, worker in enumerate(made.workers, 1):
                own[f"worker-{number}"] = with_login(url, worker, made.tokens[worker])
            own["worker"] = url if "@" in url else own["worker-1"]
        added[server] = urls | own
    return msgspec.structs.replace(target, **added)


class Party:
    def __init__(self, connections: Connections, party: str) -> None:
        self.party = party
        self.bus = partial(connections.nats, party)
        self.port = partial(connections.redis, party)

    async def ask(self, subject: str, sender: str = PREFIX, **fields: Any) -> Any:
        return await (await self.bus()).ask(subject, new_packet(sender, **fields))

    async def get(self, pointer: str) -> Any:
        return await (await self.port()).run("GET", payloads.key_of(pointer))


class Tenant(Party):
    def __init__(
        self, connections: Connections, gateway: Gateway, made: Throwaways, number: int
    ) -> None:
        super().__init__(connections, f"tenant-{number}")
        self.name = made.tenants[number - 1]
        self.key = made.keys[key_name(self.name, "publisher")]
        self.viewer_key = made.keys[key_name(self.name, "viewer")]
        self._gateway, self._topic = gateway, made.idle_topic

    async def offer(self, payload: bytes = BYTES, **fields: Any) -> Receipt:
        """Submit on the bus, by default a job that nobody takes."""
        request = {"job_id": new_id(), "topic": self._topic} | fields
        item = {"trace_id": new_id(), "request": request, "payload": payload}
        answer = await self.ask(subjects.SUBMIT_REQUEST, mesh={"submissions": {"items": [item]}})
        receipt: Receipt = next(iter(answer.receipts.items), Receipt(refusal=answer.refusal))
        return receipt

    async def submit(self, payload: bytes = BYTES, **fields: Any) -> str:
        receipt = await self.offer(payload, **fields)
        if receipt.refusal.code:
            raise UncheckedError(f"a good job was refused: {receipt.refusal.code}")
        return receipt.job_id

    async def upload(self) -> str:
        pointer = payloads.pointer(key := f"ctx:{new_id()}")
        if not await (await self.port()).may("SET", key, BYTES.decode(), "EX", "60"):
            raise UncheckedError("a tenant cannot store a payload")
        return pointer

    async def job(self, job_id: str) -> Any:
        """As the gateway shows it, or {}."""
        return await self._gateway.read(self.key, f"GET /jobs/{job_id}")

    async def cancel(self, job_id: str) -> None:
        await self._gateway.call(self.key, f"POST /jobs/{job_id}/cancel")

    async def ended(self, job_id: str) -> Any:
        async def look() -> Any:
            job = await self.job(job_id)
            return job if job.get("state") in packets.TERMINAL_STATES else None

        return await until("a job ends", look)


class Worker(Party):
    def __init__(self, connections: Connections, made: Throwaways, number: int) -> None:
        super().__init__(connections, f"worker-{number}")
        self.id = made.workers[number - 1]
        self.token, self.topic = made.tokens[self.id], topic_of(self.id)
        self._heard: list[bytes] | None = None

    async def announce(self, token: str, through: "Worker | None" = None) -> str:
        """Send a handshake and a heartbeat. Return the region in it, which is new each time."""
        if self._heard is None:
            self._heard = await (await self.bus()).hear(subjects.worker_jobs(self.id))
        bus, region = await (through or self).bus(), new_id()
        hello = {
            "component_id": self.id,
            "role": cap_pb2.COMPONENT_ROLE_WORKER,
            "supported_versions": [packets.PROTOCOL_VERSION],
            "ready_topics": [self.topic],
        }
        beat = {"worker_id": self.id, "pool": self.id, "region": region, "max_parallel_jobs": 100}
        await bus.send(subjects.HANDSHAKE, new_packet(self.id, auth_token=token, handshake=hello))
        await bus.send(subjects.HEARTBEAT, new_packet(self.id, auth_token=token, heartbeat=beat))
        return region

    async def received(self, job_id: str) -> BusPacket | None:
        jobs = (BusPacket.FromString(data) for data in self._heard or ())
        return next((job for job in jobs if job.job_request.job_id == job_id), None)

    async def take(self, tenant: Tenant, payload: bytes = BYTES, **fields: Any) -> BusPacket:
        """Hold a new job of that tenant."""
        await self.announce(self.token)
        job_id = await tenant.submit(payload, topic=self.topic, **fields)
        return await until("a worker with its token gets a job", partial(self.received, job_id))

    async def piece(self, subject_of: "Worker", **item: Any) -> Pieces.Item:
        """Read or write over NATS, in the name of that worker."""
        subject, pieces = subjects.worker_payload(self.id), {"pieces": {"items": [item]}}
        answer = await self.ask(subject, subject_of.id, mesh=pieces)
        found: Pieces.Item = next(iter(answer.pieces.items), Pieces.Item(refusal=answer.refusal))
        return found

    async def write(self, job: BusPacket) -> bool:
        key = payloads.RESULT + job.job_request.job_id
        return await (await self.port()).may("SET", key, BYTES.decode())

    async def report(self, job: BusPacket, state: str, as_worker: "Worker | None" = None) -> None:
        """Send a result with our own token, and return once the mesh has dealt with it."""
        request, name, bus = job.job_request, (as_worker or self).id, await self.bus()
        result = {
            "job_id": request.job_id,
            "worker_id": name,
            "status": packets.STATUS_OF[state],
            "execution_ms": 1,
            "dispatch": request.dispatch,
        }
        if state == "SUCCEEDED":
            result["result_ptr"] = payloads.pointer(payloads.RESULT + request.job_id)
        packet = new_packet(name, trace_id=job.trace_id, auth_token=self.token, job_result=result)
        receipts = await bus.hear(inbox := bus.nats.new_inbox())
        await bus.send(subjects.RESULT, packet, **{subjects.RECEIPT_HEADER: inbox})
        await until("the mesh has dealt with a result", partial(asyncio.sleep, 0, receipts))

    async def finish(self, job: BusPacket, state: str = "SUCCEEDED") -> None:
        await self.get(job.job_request.context_ptr)
        await self.write(job)
        await self.report(job, state)


class Parties:
    """`owner` has the jobs that `other` tries to reach; `holder` those that `neighbour` does."""

    def __init__(self, connections: Connections, gateway: Gateway, made: Throwaways) -> None:
        self.connections, self.gateway, self.made = connections, gateway, made
        self.admin_key = connections.target.api_key
        self.owner, self.other = (Tenant(connections, gateway, made, n) for n in (1, 2))
        workers = (Worker(connections, made, number) for number in (1, 2, 3))
        self.holder, self.neighbour, self.newcomer = workers

    async def ended_job(self, state: str = "SUCCEEDED") -> Any:
        """One of the owner's, as the gateway shows it."""
        job = await self.holder.take(self.owner)
        await self.holder.finish(job, state)
        return await self.owner.ended(job.job_request.job_id)
