"""Following jobs to their outcomes.

Outcomes are announced, and an announcement can be missed. So the mesh is also asked: about a
job that another process submitted, after every gap in the connection, and now and then.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Final
from weakref import WeakValueDictionary

from google.protobuf.message import DecodeError
from nats.aio.msg import Msg

from capward.client._job import Job, progress_of
from capward.errors import CapwardError, Code, JobFailedError, RefusedError, UnavailableError
from capward.mesh.base.backlog import BATCH_ITEMS, Backlog
from capward.mesh.connect import submitting
from capward.mesh.connect.connection import RETRY_SECONDS, Connection
from capward.mesh.protocol import packets, payloads, subjects
from capward.mesh.protocol.names import quoted
from capward.wire import cap_pb2, mesh_pb2
from capward.wire.packet_pb2 import BusPacket

REVIEW_SECONDS: Final = 15.0
UNKNOWN_SECONDS: Final = 3.0  # a job that was only published may not have been judged yet
READ_ITEMS: Final = 128  # results in one call
_ENDED: Final = frozenset(packets.STATUS_OF[state] for state in packets.TERMINAL_STATES)


def _no_job(job_id: str) -> RefusedError:
    return RefusedError(Code.NOT_FOUND, f"there is no job {quoted(job_id)}, or it has expired")


class Tracker:
    def __init__(
        self, connection: Connection, envelope: Callable[[], BusPacket], seconds: float
    ) -> None:
        self._connection = connection
        self._envelope = envelope
        self._seconds = seconds
        self._open: WeakValueDictionary[str, Job] = WeakValueDictionary()
        self._unread: Backlog[tuple[Job, str]] = Backlog(1 << 24)
        self._doubted: set[str] = set()
        self._unknown: dict[str, float] = {}  # since when
        self._wake = asyncio.Event()
        self._hearing = False
        self.submitting: set[str] = set()

    async def open(self) -> None:
        await self._connection.nats.subscribe(subjects.OUTCOMES, cb=self._on_outcomes)

    def track(self, job_id: str) -> Job:
        if (job := self._open.get(job_id)) is None:
            job = self._open[job_id] = Job(self, job_id)
        return job

    def doubt(self, *ids: str) -> None:
        """Ask about these jobs soon; with none, about all."""
        self._doubted.update(ids or self._open)
        self._wake.set()

    def close(self) -> None:
        closed = UnavailableError("the client was closed")
        for job in [*self._open.values(), *(job for job, _ in self._unread.drain())]:
            job._end(closed)

    async def _on_outcomes(self, message: Msg) -> None:
        """A publisher can have any reply sent here. No reply is a bundle."""
        with suppress(RefusedError, DecodeError):
            for packet in map(
                BusPacket.FromString, packets.parse(message.data).mesh.bundle.packets
            ):
                self._conclude(packet.job_result, packet.mesh)

    def _conclude(
        self, result: cap_pb2.JobResult, beside: mesh_pb2.Mesh | mesh_pb2.JobState
    ) -> None:
        if result.status not in _ENDED or (job := self._open.pop(result.job_id, None)) is None:
            return
        if result.status == cap_pb2.JOB_STATUS_SUCCEEDED:
            if key := payloads.key_of(result.result_ptr):
                self._unread.put((job, key))
            else:
                job._end(b"null")
            return
        why = (
            result.error_code,
            result.error_message,
            packets.violations_from_wire(beside.outcome.violations),
        )
        state = packets.STATE_OF[result.status]
        job._end(RefusedError(*why) if state == "DENIED" else JobFailedError(job.id, state, *why))

    async def read_results(self) -> None:
        while batch := await self._unread.take(READ_ITEMS):
            failure: CapwardError = UnavailableError("the client was closed")
            try:
                read = partial(self._connection.redis.mget, [key for _, key in batch])
                for (job, _), data in zip(batch, await self._connection.stored(read), strict=True):
                    job._end(_no_job(job.id) if data is None else data)
            except CapwardError as error:
                failure = error
            finally:
                for job, _ in batch:
                    job._end(failure)

    async def review(self) -> None:
        while True:
            try:
                await asyncio.wait_for(self._wake.wait(), REVIEW_SECONDS)
            except TimeoutError:
                self.doubt()
            self._wake.clear()
            ids, self._doubted = [each for each in self._doubted if each in self._open], set()
            unknown, self._unknown = self._unknown, {}
            with suppress(CapwardError):
                while ids:
                    states = await self._ask(ids[:BATCH_ITEMS])
                    del ids[: len(states)]
                    for state in states:
                        self._weigh(state, unknown.get(state.job_id, time.monotonic()))
            if again := [*ids, *self._unknown]:
                await asyncio.sleep(RETRY_SECONDS)
                self.doubt(*again)

    def _weigh(self, state: mesh_pb2.JobState, unknown_since: float) -> None:
        if state.HasField("result"):
            self._conclude(state.result, state)
        elif state.status or state.job_id in self.submitting:
            return
        elif time.monotonic() - unknown_since < UNKNOWN_SECONDS:
            self._unknown[state.job_id] = unknown_since
        elif job := self._open.pop(state.job_id, None):
            job._end(_no_job(job.id))

    async def _ask(self, ids: Sequence[str]) -> Sequence[mesh_pb2.JobState]:
        packet = self._envelope()
        packet.mesh.job_query.job_ids.extend(ids)
        mesh = await submitting.request(
            self._connection, subjects.JOB_GET, packet.SerializeToString(), self._seconds
        )
        return mesh.job_states.items

    async def state_of(self, job_id: str) -> mesh_pb2.JobState:
        (state,) = await self._ask([job_id])
        if not state.status:
            raise _no_job(job_id)
        return state

    async def withdraw(self, job_id: str, reason: str) -> mesh_pb2.JobState:
        packet = self._envelope()
        cancel = packet.job_cancel
        cancel.job_id, cancel.reason, cancel.requested_by = job_id, reason, packet.sender_id
        mesh = await submitting.request(
            self._connection, subjects.JOB_WITHDRAW, packet.SerializeToString(), self._seconds
        )
        return mesh.job_states.items[0]

    async def hear_progress(self) -> None:
        async def receive(message: Msg) -> None:
            with suppress(RefusedError):
                said = packets.parse(message.data).job_progress
                if job := self._open.get(said.job_id):
                    job._report(progress_of(said))

        if not self._hearing:
            self._hearing = True
            await self._connection.nats.subscribe(subjects.VERIFIED_PROGRESS, cb=receive)
