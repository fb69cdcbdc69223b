"""Submitting jobs by request, for the client and for a worker's child jobs.

Whatever is submitted while one request is under way shares the next. A request that gets no
answer is sent again with the same job ids, which the mesh takes as repeats.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Final, Literal, TypedDict

import msgspec
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from redis.exceptions import RedisError

from capward.errors import CapwardError, Code, RefusedError, UnavailableError
from capward.mesh.base.backlog import Backlog
from capward.mesh.base.tasks import end
from capward.mesh.base.times import now_ms
from capward.mesh.base.units import KIB
from capward.mesh.connect.connection import RETRY_SECONDS, Connection
from capward.mesh.protocol import packets, payloads
from capward.mesh.protocol.limits import PAGE_BYTES, PAYLOAD_BYTES, REQUEST_BYTES
from capward.wire import mesh_pb2
from capward.wire.packet_pb2 import BusPacket

ATTEMPT_SECONDS: Final = 10.0
REPEAT_SECONDS: Final = 2.0  # a request is lost without an error if its receiver crashes
SMALL_BYTES: Final = 64 * KIB  # a larger payload goes through Redis
STORED_SECONDS: Final = 3600  # it waits there this long to be admitted

Item = mesh_pb2.Submissions.Item


class Options(TypedDict, total=False):
    """What a job can be submitted with, beside its topic and payload."""

    job_id: str
    priority: Literal["critical", "interactive", "batch"]
    deadline: float  # seconds from now
    idempotency_key: str
    requires: Iterable[str]
    labels: Mapping[str, str]
    tenant: str
    trace_id: str


def new_id() -> str:
    """It starts with the time, so that jobs lie together in the evidence's index."""
    return f"{now_ms():011x}{os.urandom(10).hex()}"


def encode(value: Any) -> bytes:
    data = msgspec.json.encode(value)
    if len(data) > PAYLOAD_BYTES:
        raise payloads.too_large(len(data))
    return data


def item_for(topic: str, payload: bytes, options: Options) -> Item:
    job_id = options.get("job_id") or new_id()
    item = Item(trace_id=options.get("trace_id") or job_id, payload=payload)
    request = item.request
    request.job_id, request.topic = job_id, topic
    if not options:
        return item
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"a job has no option {min(unknown)!r}")
    if priority := options.get("priority"):
        if priority not in packets.PRIORITIES:
            raise ValueError(f"priority is one of {', '.join(packets.PRIORITIES)}")
        request.priority = packets.PRIORITIES[priority]
    if (deadline := options.get("deadline")) is not None:
        request.budget.deadline_ms = max(1, round(deadline * 1000))
    if key := options.get("idempotency_key"):
        request.meta.idempotency_key = key
    if requires := options.get("requires"):
        request.meta.requires.extend([requires] if isinstance(requires, str) else requires)
    request.labels.update(options.get("labels") or {})
    request.tenant_id = options.get("tenant") or ""
    if (size := request.ByteSize()) > REQUEST_BYTES - PAGE_BYTES:
        raise RefusedError(Code.PACKET_TOO_LARGE, f"the job's labels and options have {size} bytes")
    return item


async def request(
    connection: Connection, subject: str, data: bytes, seconds: float
) -> mesh_pb2.Mesh:
    """Ask until the mesh answers, or the time is up. The request must be safe to repeat.

    This is on each job's path, where tenacity would add 50 microseconds.
    """
    deadline = time.monotonic() + seconds
    cause = "NATS is not connected"
    while time.monotonic() < deadline:
        if connection.nats.is_connected:
            cause = "the mesh did not answer"
            with suppress(NatsError):
                reply = await _reply_to_latest(connection, subject, data, deadline)
                mesh = packets.parse(reply.data).mesh
                if not mesh.HasField("refusal"):
                    return mesh
                if mesh.refusal.code != Code.UNAVAILABLE:
                    raise packets.refused_from_wire(mesh.refusal)
                cause = mesh.refusal.message
        await asyncio.sleep(RETRY_SECONDS)
    raise UnavailableError(f"{cause}, for {seconds:g} s")


async def _reply_to_latest(
    connection: Connection, subject: str, data: bytes, deadline: float
) -> Msg:
    """Repeat the request until any copy is answered.

    Only the latest one's reply counts: after an earlier refusal, a repeat may still be admitted.
    """
    tries: list[asyncio.Task[Msg]] = []
    try:
        while connection.nats.is_connected and (left := deadline - time.monotonic()) > 0:
            asking = connection.nats.request(subject, data, min(left, ATTEMPT_SECONDS))
            tries.append(latest := asyncio.create_task(asking))
            await asyncio.wait([latest], timeout=REPEAT_SECONDS)
            if latest.done() or any(each.done() and not each.exception() for each in tries):
                return await tries.pop()
            tries = [each for each in tries if not each.done()]
        raise NatsError
    finally:
        if tries:
            await end(tries)


class Pending(msgspec.Struct, gc=False):
    item: Item
    size: int
    receipt: "asyncio.Future[mesh_pb2.Receipt]"


class Submitter:
    def __init__(
        self,
        connection: Connection,
        subject: str,
        envelope: Callable[[], BusPacket],
        seconds: float,
    ) -> None:
        self._connection = connection
        self._subject = subject
        self._envelope = envelope
        self._seconds = seconds
        self.serialize: Callable[[BusPacket], bytes] = lambda packet: packet.SerializeToString()
        self._backlog: Backlog[Pending] = Backlog(1 << 24)

    def submit(self, item: Item) -> "asyncio.Future[mesh_pb2.Receipt]":
        receipt: asyncio.Future[mesh_pb2.Receipt] = asyncio.get_running_loop().create_future()
        if not self._backlog.put(Pending(item, item.ByteSize(), receipt)):
            raise UnavailableError("the connection is closed")
        return receipt

    async def run(self, *, may_use_redis: bool) -> None:
        batch: list[Pending] = []
        try:
            while batch := await self._backlog.take():
                try:
                    for group in packets.split_by_bytes(batch, lambda each: each.size + 8):
                        if awaited := [each for each in group if not each.receipt.done()]:
                            await self._send(awaited, may_use_redis=may_use_redis)
                except CapwardError as error:
                    _fail(batch, error)
        finally:
            self._backlog.close()
            _fail([*batch, *self._backlog.drain()], UnavailableError("the connection was closed"))

    async def _send(self, group: list[Pending], *, may_use_redis: bool) -> None:
        packet = self._envelope()
        for each in group:
            if may_use_redis and each.size > SMALL_BYTES:
                await self._store(each.item)
            packet.mesh.submissions.items.append(each.item)
        data = self.serialize(packet)
        try:
            mesh = await request(self._connection, self._subject, data, self._seconds)
        except RefusedError:
            await self._discard(each.item for each in group)
            raise
        for each, receipt in zip(group, mesh.receipts.items, strict=True):
            if each.size > SMALL_BYTES and not _needs_payload(each.item, receipt):
                await self._discard([each.item])
            if not each.receipt.done():
                each.receipt.set_result(receipt)

    async def _discard(self, items: Iterable[Item]) -> None:
        """Delete the payloads that were stored for jobs which the mesh has not kept."""
        if keys := [key for item in items if (key := payloads.key_of(item.request.context_ptr))]:
            with suppress(RedisError):  # they expire anyway
                await self._connection.redis.unlink(*keys)

    async def _store(self, item: Item) -> None:
        key = payloads.CONTEXT + payloads.copy_key("", item.request.job_id, item.payload)[0]
        redis, payload = self._connection.redis, item.payload
        try:
            async with asyncio.timeout(self._seconds):
                await self._connection.stored(lambda: redis.set(key, payload, ex=STORED_SECONDS))
        except TimeoutError:
            raise UnavailableError("Redis cannot be reached") from None
        item.request.context_ptr, item.payload = payloads.pointer(key), b""


def _needs_payload(item: Item, receipt: mesh_pb2.Receipt) -> bool:
    """Not after a repeated idempotency key, or for a job that found no room."""
    return receipt.job_id == item.request.job_id and receipt.refusal.code != Code.OVERLOADED


def _fail(batch: list[Pending], error: CapwardError) -> None:
    for each in batch:
        if not each.receipt.done():
            each.receipt.set_exception(error)
            each.receipt.exception()  # marks it as retrieved: a caller reads only the first of many
