"""Sending results to the mesh: those that are ready together share a packet.

A single NATS server acknowledges no result. So the worker keeps each one until the server answers
a ping DURABLE_SECONDS later, and sends it again if the connection breaks before that.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Final

from nats.errors import Error as NatsError

from capward.mesh.base.backlog import Backlog
from capward.mesh.base.units import KIB
from capward.mesh.connect.connection import RETRY_SECONDS, Connection
from capward.mesh.protocol import packets, payloads, subjects
from capward.worker._announcer import Announcer
from capward.worker._handlers import Outcome
from capward.worker._job import Job
from capward.worker._receipts import Receipts

RESULT_BYTES: Final = 4 * KIB  # the most that a result takes beside its output and message
DURABLE_SECONDS: Final = 2.0  # by then the server has written what it received

Finished = tuple[Job, Outcome, int]  # with the milliseconds that it ran


def result_pointer(job: Job) -> str:
    return payloads.pointer(payloads.RESULT + job.id)


def _weight(finished: Finished) -> int:
    outcome = finished[1]
    return RESULT_BYTES + len(outcome.output) + 4 * len(outcome.message)  # 4 bytes a character


class ResultSender:
    def __init__(
        self, connection: Connection, announcer: Announcer, on_sent: Callable[[Job], None]
    ) -> None:
        self.finished: Backlog[Finished] = Backlog(1 << 24)
        self.unconfirmed = False  # the server is not known to have every result
        self.receipts = Receipts(connection.nats)
        self._connection = connection
        self._reconnects = 0
        self._announcer = announcer
        self._on_sent = on_sent
        self._recent: deque[tuple[float, list[bytes]]] = deque()

    async def run(self) -> None:
        while batch := await self.finished.take():
            groups = packets.split_by_bytes(batch, _weight)
            await self._publish([self._packet(group) for group in groups])
            for job, _, _ in batch:
                self._on_sent(job)

    def _packet(self, group: list[Finished]) -> bytes:
        packet = self._announcer.envelope(group[0][0].trace_id)
        sender = packet.sender_id
        for number, (job, outcome, execution_ms) in enumerate(group):
            result = packet.mesh.results.items.add() if number else packet.job_result
            result.job_id, result.worker_id = job.id, sender
            result.status, result.execution_ms = packets.STATUS_OF[outcome.state], execution_ms
            result.dispatch.dispatch_id = job._attempt_id
            packet.mesh.results.outputs.append(outcome.output)
            if outcome.stored:
                result.result_ptr = result_pointer(job)
            elif not outcome.output:
                result.error_code, result.error_message = outcome.code, outcome.message
        return self._announcer.serialize(packet)

    async def _publish(self, results: list[bytes]) -> None:
        """Retry until NATS takes them. Each job passes here, so it does without tenacity."""
        nats = self._connection.nats
        while True:
            if nats.is_connected:
                self.unconfirmed = True
                send: Callable[[bytes], Awaitable[None]] = partial(nats.publish, subjects.RESULT)
                if self.receipts.needed:
                    send = self.receipts.publish
                else:
                    self._recent.append((time.monotonic(), results))
                try:
                    for data in results:
                        await send(data)
                    return
                except NatsError:
                    pass
            await asyncio.sleep(RETRY_SECONDS / 5)

    async def resend_after_reconnect(self) -> None:
        """After a reconnect, send again what the old connection may have swallowed."""
        if self._reconnects != (reconnects := self._connection.nats.stats["reconnects"]):
            self._reconnects = reconnects
            again = [data for _, results in self._recent for data in results]
            self._recent.clear()
            if again:
                await self._publish(again)

    async def resend_unconfirmed(self) -> None:
        while True:
            await asyncio.sleep(DURABLE_SECONDS / 2)
            with suppress(NatsError):
                await self.receipts.repeat()
            if self._recent:
                await self.confirm_delivery()

    async def confirm_delivery(self) -> bool:
        """Whether the server has every result so far. Drops the copies that it has stored."""
        await self.resend_after_reconnect()
        asked_at, stats = time.monotonic(), self._connection.nats.stats
        if not await self._connection.round_trip() or stats["reconnects"] != self._reconnects:
            return False
        while self._recent and self._recent[0][0] < asked_at - DURABLE_SECONDS:
            self._recent.popleft()
        self.unconfirmed = bool(self._recent) and self._recent[-1][0] > asked_at
        return True
