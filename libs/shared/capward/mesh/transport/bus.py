"""A service's connection to NATS: events, and requests of any size.

A Mesh message larger than a page is cut up. The first page of a request goes to the queue
group, and the replica that takes it names an inbox of its own for the others.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, Final, TypeVar

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.errors import Error as NatsError
from nats.js import JetStreamContext
from nats.js.errors import APIError

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.api.commands import Command, Event
from capward.mesh.protocol import packets, subjects
from capward.mesh.protocol.limits import PAGE_BYTES
from capward.wire.mesh_pb2 import Call, Mesh, Page

R = TypeVar("R")
E = TypeVar("E", bound=Event)

REQUEST_SECONDS: Final = 10.0
FIRST_TRY_SECONDS: Final = 3.0  # a request dies silently with the replica that holds it
JETSTREAM_SECONDS: Final = 5.0
REPEAT_SECONDS: Final = 1.0
NO_RESPONDERS: Final = "503"
_NO_JETSTREAM: Final = "JetStream did not answer. Is nats-server running with -js?"


class JetStreamError(UnavailableError):
    """JetStream answered with an error."""

    def __init__(self, cause: APIError) -> None:
        super().__init__(f"JetStream: {cause.description}")
        self.not_found = cause.code == HTTPStatus.NOT_FOUND
        self.number = cause.err_code


def call(name: str, value: Any) -> Mesh:
    return Mesh(call=Call(name=name, body=msgspec.json.encode(value)))


def checked(answer: Mesh) -> Mesh:
    """Raise what a refusal stands for."""
    if answer.HasField("refusal"):
        if answer.refusal.code == Code.UNAVAILABLE:
            raise UnavailableError(answer.refusal.message)
        raise packets.refused_from_wire(answer.refusal)
    return answer


def status_of(message: Msg) -> str:
    """The status of a message that the server itself sent, or ""."""
    return message.headers.get("Status", "") if message.headers and not message.data else ""


class Bus:
    def __init__(self, nats: Client, sender: str) -> None:
        self.nats = nats
        self.sender = sender
        self._inbox = ""
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Queue[Msg | None]] = {}
        self._jetstream = nats.jetstream(timeout=JETSTREAM_SECONDS)

    async def open(self) -> Subscription:
        self._inbox = self.nats.new_inbox()
        return await self.nats.subscribe(f"{self._inbox}.*", cb=self._deliver)

    async def _deliver(self, message: Msg) -> None:
        if queue := self._waiting.get(message.subject):
            queue.put_nowait(message)

    def abandon_requests(self) -> None:
        """Fail what is under way: its replies went with the connection."""
        for queue in self._waiting.values():
            queue.put_nowait(None)

    @contextmanager
    def mailbox(self) -> Iterator[tuple[str, "asyncio.Queue[Msg | None]"]]:
        """A fresh reply subject and what arrives on it; None if the connection drops."""
        subject = f"{self._inbox}.{next(self._numbers)}"
        self._waiting[subject] = asyncio.Queue()
        try:
            yield subject, self._waiting[subject]
        finally:
            del self._waiting[subject]

    async def announce(self, event: Event) -> None:
        """At most once. The event must fit in one packet."""
        name = type(event).__name__
        await self.nats.publish(subjects.event(name), packets.wrap(self.sender, call(name, event)))

    async def listen(
        self, kind: type[E], handler: Callable[[E], Awaitable[None]], queue: str = ""
    ) -> None:
        decoder = msgspec.json.Decoder(kind)

        async def receive(message: Msg) -> None:
            try:
                event = decoder.decode(packets.parse(message.data).mesh.call.body)
            except (RefusedError, msgspec.DecodeError):
                return
            await handler(event)

        await self.nats.subscribe(subjects.event(kind.__name__), queue=queue, cb=receive)

    async def ask(self, command: Command[R], seconds: float = REQUEST_SECONDS) -> R:
        """Raise RefusedError, or UnavailableError, after which it may or may not have run."""
        if command.holds_work and seconds > FIRST_TRY_SECONDS:
            with suppress(TimeoutError):
                async with asyncio.timeout(FIRST_TRY_SECONDS):
                    return await self._ask(command, seconds)
        return await self._ask(command, seconds)

    async def _ask(self, command: Command[R], seconds: float) -> R:
        name = type(command).__name__
        first, *rest = self._pages(call(name, command))
        try:
            with self.mailbox() as (reply, replies):
                async with asyncio.timeout(seconds):
                    await self._request(subjects.command(command.service, name), first, reply)
                    answer = await _next(replies)
                    if target := answer.page.continue_at:
                        for page in rest:
                            await self._request(target, page, reply)
                        answer = await _next(replies)
                    answer = await _joined(answer, replies)
        except (TimeoutError, NatsError, UnavailableError):
            raise UnavailableError(f"the {command.service} service did not answer") from None
        value: R = command.answer_decoder().decode(checked(answer).call.body)
        return value

    async def exchange(self, subject: str, packet: bytes, seconds: float) -> Mesh:
        """One packet of the caller's own, and an answer of any size. Raises as `ask` does."""
        try:
            with self.mailbox() as (reply, replies):
                async with asyncio.timeout(seconds):
                    await self._request(subject, packet, reply)
                    answer = await _joined(await _next(replies), replies)
        except (TimeoutError, NatsError, UnavailableError):
            raise UnavailableError("the mesh did not answer") from None
        return checked(answer)

    async def _request(self, subject: str, data: bytes, reply: str) -> None:
        self._require_connection()
        await self.nats.publish(subject, data, reply)

    def _require_connection(self) -> None:
        """nats-py would buffer the request, and it would run long after we gave up on it."""
        if not self.nats.is_connected:
            raise UnavailableError("NATS is not connected")

    async def receive(self, message: Msg) -> Mesh:
        """The whole of a request, fetching its further pages if it has any."""
        mesh = packets.parse(message.data).mesh
        if not mesh.HasField("page"):
            return mesh
        with self.mailbox() as (inbox, pages):
            await self.reply(message.reply, Mesh(page=Page(continue_at=inbox)))
            async with asyncio.timeout(REQUEST_SECONDS):
                return await _joined(mesh, pages)

    async def reply(self, subject: str, mesh: Mesh) -> None:
        if subjects.is_inbox(subject):
            for page in self._pages(mesh):
                await self.nats.publish(subject, page)

    def _pages(self, mesh: Mesh) -> list[bytes]:
        whole = packets.wrap(self.sender, mesh)
        if len(whole) <= PAGE_BYTES + PAGE_BYTES // 2:
            return [whole]
        data = mesh.SerializeToString()
        pieces = [data[start : start + PAGE_BYTES] for start in range(0, len(data), PAGE_BYTES)]
        return [
            packets.wrap(self.sender, Mesh(page=Page(index=index, count=len(pieces), data=piece)))
            for index, piece in enumerate(pieces)
        ]

    async def jetstream_json(
        self, subject: str, data: bytes, headers: dict[str, str] | None, *, repeat: bool
    ) -> dict[str, Any]:
        """As `jetstream`, for appends and for polls of a stream's state.

        These are made for each job and many times a second, and cost half as much again in nats-py.
        A cluster drops requests while it elects a leader, so pass `repeat` where that is safe.
        """
        self._require_connection()
        with self.mailbox() as (reply, replies), suppress(TimeoutError, NatsError):
            async with asyncio.timeout(JETSTREAM_SECONDS):
                while self.nats.is_connected:
                    await self.nats.publish(subject, data, reply, headers)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(REPEAT_SECONDS if repeat else None):
                            message = await replies.get()
                        if message and message.data:
                            return _json_answer(message.data)
                        break
        raise UnavailableError(_NO_JETSTREAM)

    async def jetstream(self, request: Callable[[JetStreamContext], Awaitable[R]]) -> R:
        """Make one of nats-py's JetStream calls. Raise JetStreamError or UnavailableError."""
        self._require_connection()
        try:
            return await request(self._jetstream)
        except NatsError as error:
            if isinstance(error, APIError) and error.description:
                raise JetStreamError(error) from None
        raise UnavailableError(_NO_JETSTREAM)


def _json_answer(data: bytes) -> dict[str, Any]:
    answer = msgspec.json.decode(data, type=dict[str, Any])
    if error := answer.get("error"):
        raise JetStreamError(
            APIError(error["code"], error.get("description"), error.get("err_code"))
        )
    return answer


async def _next(replies: "asyncio.Queue[Msg | None]") -> Mesh:
    message = await replies.get()
    if message is None or status_of(message) == NO_RESPONDERS:
        raise UnavailableError("nobody is listening")
    return packets.parse(message.data).mesh


async def _joined(first: Mesh, replies: "asyncio.Queue[Msg | None]") -> Mesh:
    if not first.HasField("page"):
        return first
    pieces = [first.page.data]
    for index in range(1, first.page.count):
        page = (await _next(replies)).page
        if page.index != index:
            raise UnavailableError("a page was lost")
        pieces.append(page.data)
    return Mesh.FromString(b"".join(pieces))
