"""Getting results to the mesh: stored in one Redis call for the lot, then published.

A single server acknowledges no result. So each is kept until the server has been seen alive well
after it was sent, and is sent again if the connection breaks before that.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Final

from nats.errors import Error as NatsError

from capward.errors import CapwardError, Code
from capward.mesh.base.backlog import Backlog
from capward.mesh.connect.connection import RETRY_SECONDS, Connection
from capward.mesh.protocol import packets, payloads, subjects
from capward.worker._handlers import Ending, log
from capward.worker._job import Job
from capward.worker._presence import Presence
from capward.worker._receipts import Receipts

PACKET_RESULTS: Final = 64  # they fit even with the longest messages
SETTLE_SECONDS: Final = 2.0  # by then the server has written what it received

Finished = tuple[Job, Ending, int]  # with the milliseconds that it ran


class Results:
    def __init__(
        self, connection: Connection, presence: Presence, on_sent: Callable[[Job], None]
    ) -> None:
        self.finished: Backlog[Finished] = Backlog(1 << 24)
        self.unsettled = False  # the server is not known to have every result
        self.receipts = Receipts(connection.nats)
        self._connection = connection
        self._reconnects = 0
        self._presence = presence
        self._on_sent = on_sent
        self._recent: deque[tuple[float, list[bytes]]] = deque()

    async def run(self) -> None:
        while batch := await self.finished.take():
            outputs = {payloads.RESULT + job.id: end.output for job, end, _ in batch if end.output}
            try:
                if outputs:
                    await self._connection.stored(partial(self._connection.redis.mset, outputs))
            except CapwardError as error:
                log.error("results cannot be stored: %s", error)
                unstored = Ending("FAILED_RETRYABLE", b"", Code.WORKER_FAILED, str(error))
                batch = [(job, unstored if end.output else end, ms) for job, end, ms in batch]
            size = PACKET_RESULTS if self._presence.heard else 1
            groups = (batch[start : start + size] for start in range(0, len(batch), size))
            await self._publish([self._packet(group) for group in groups])
            for job, _, _ in batch:
                self._on_sent(job)

    def _packet(self, group: list[Finished]) -> bytes:
        packet = self._presence.envelope(group[0][0]._attempt_id)
        sender = packet.sender_id
        for number, (job, ending, execution_ms) in enumerate(group):
            result = packet.mesh.results.items.add() if number else packet.job_result
            result.job_id, result.worker_id = job.id, sender
            result.status, result.execution_ms = packets.STATUS_OF[ending.state], execution_ms
            result.dispatch.dispatch_id = job._attempt_id
            if ending.output:
                result.result_ptr = payloads.pointer(payloads.RESULT + job.id)
            else:
                result.error_code, result.error_message = ending.code, ending.message
        return self._presence.seal(packet)

    async def _publish(self, results: list[bytes]) -> None:
        nats = self._connection.nats
        while True:
            if nats.is_connected:
                self.unsettled = True
                send: Callable[[bytes], Awaitable[None]] = partial(nats.publish, subjects.RESULT)
                if self._presence.heard and self.receipts.needed:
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

    async def catch_up(self) -> None:
        """After a reconnect, send again what the old connection may have swallowed."""
        if self._reconnects != (reconnects := self._connection.nats.stats["reconnects"]):
            self._reconnects = reconnects
            again = [data for _, results in self._recent for data in results]
            self._recent.clear()
            if again:
                await self._publish(again)

    async def tend(self) -> None:
        while True:
            await asyncio.sleep(SETTLE_SECONDS / 2)
            with suppress(NatsError):
                await self.receipts.repeat()
            if self._recent:
                await self.settle()

    async def settle(self) -> bool:
        """Whether the server has everything so far. Forgets what is safe by now."""
        await self.catch_up()
        asked_at, stats = time.monotonic(), self._connection.nats.stats
        if not await self._connection.round_trip() or stats["reconnects"] != self._reconnects:
            return False
        while self._recent and self._recent[0][0] < asked_at - SETTLE_SECONDS:
            self._recent.popleft()
        self.unsettled = bool(self._recent) and self._recent[-1][0] > asked_at
        return True
