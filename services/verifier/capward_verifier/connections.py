"""Listing and closing the connections of every NATS server, from the system account."""

import asyncio
import time
from contextlib import suppress
from typing import Final

import msgspec
from nats.aio.client import Client

from capward.errors import UnavailableError
from capward.mesh.transport.nats_jwt import KICK, LIST

ANSWER_SECONDS: Final = 3.0
GATHER_SECONDS: Final = 0.5  # after the first answer, for the other servers of a cluster
PAUSE_SECONDS: Final = 0.1  # between lists, however many callers want one
# Every account in one answer: pages would skip a connection when an earlier one closes.
_QUERY: Final = msgspec.json.encode({"auth": True, "limit": 1_000_000})


class Connection(msgspec.Struct):
    cid: int  # its number on its server, which is never used again
    start: str = ""
    account: str = ""  # empty until it is let in, and till then its `user` is only a claim
    user: str = msgspec.field(default="", name="authorized_user")
    server: str = ""

    @property
    def id(self) -> str:
        return f"{self.server} {self.cid}"


class _Server(msgspec.Struct):
    id: str
    cluster: str = ""


class _Data(msgspec.Struct):
    connections: list[Connection] | None = None


class _Answer(msgspec.Struct):
    server: _Server
    data: _Data


class Connections:
    def __init__(self, nats: Client) -> None:
        self._nats = nats
        self._asking = asyncio.Lock()
        self._asked_at = float("-inf")
        self._found: list[Connection] = []

    async def open_now(self) -> list[Connection]:
        """Callers share a list that was asked for after they came."""
        called_at = time.monotonic()
        async with self._asking:
            if self._asked_at <= called_at:
                await asyncio.sleep(max(0, self._asked_at + PAUSE_SECONDS - time.monotonic()))
                self._asked_at, self._found = time.monotonic(), await self._ask()
            return self._found

    async def _ask(self) -> list[Connection]:
        answers: list[_Answer] = []
        inbox = await self._nats.subscribe(self._nats.new_inbox())
        try:
            await self._nats.publish(LIST, _QUERY, inbox.subject)
            with suppress(TimeoutError):
                while not answers or answers[0].server.cluster:
                    message = await inbox.next_msg(GATHER_SECONDS if answers else ANSWER_SECONDS)
                    if message.data:
                        answers.append(msgspec.json.decode(message.data, type=_Answer))
        finally:
            await inbox.unsubscribe()
        if not answers:
            raise UnavailableError("NATS did not list its connections")
        return [
            msgspec.structs.replace(each, server=answer.server.id)
            for answer in answers
            for each in answer.data.connections or ()
        ]

    async def close(self, connection: Connection) -> None:
        order = msgspec.json.encode({"cid": connection.cid})
        await self._nats.request(KICK.replace("*", connection.server), order, ANSWER_SECONDS)
