"""Following jobs to their outcomes.

The mesh announces outcomes, but the client can miss an announcement. So the tracker also polls:
for a job that another process submitted, after each reconnect, and every POLL_SECONDS.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final
from weakref import WeakValueDictionary

from google.protobuf.message import DecodeError
from nats.aio.msg import Msg

from capward.client._job import Job, progress_of
from capward.client._queries import JobQueries, no_such_job
from capward.errors import CapwardError, JobFailedError, RefusedError, UnavailableError
from capward.mesh.base.backlog import BATCH_ITEMS, Backlog
from capward.mesh.connect.connection import RETRY_SECONDS, Connection
from capward.mesh.protocol import packets, payloads, subjects
from capward.wire import cap_pb2, mesh_pb2
from capward.wire.packet_pb2 import BusPacket

POLL_SECONDS: Final = 15.0
UNKNOWN_SECONDS: Final = 3.0  # a job that was only published may not have been judged yet
READ_ITEMS: Final = 128  # results in one call
_ENDED: Final = frozenset(packets.STATUS_OF[state] for state in packets.TERMINAL_STATES)


class Tracker:
    def __init__(
        self, connection: Connection, envelope: Callable[[], BusPacket], seconds: float
    ) -> None:
        self._connection = connection
        self._queries = JobQueries(connection, envelope, seconds, self._on_progress)
        self._open: WeakValueDictionary[str, Job] = WeakValueDictionary()
        self._unread: Backlog[tuple[Job, str]] = Backlog(1 << 24)
        self._to_poll: set[str] = set()
        self._unknown: dict[str, float] = {}  # when each job was first reported as unknown
        self._wake = asyncio.Event()
        self.submitting: set[str] = set()

    async def open(self) -> None:
        await self._connection.nats.subscribe(subjects.OUTCOMES, cb=self._on_outcomes)

    def track(self, job_id: str) -> Job:
        if (job := self._open.get(job_id)) is None:
            job = self._open[job_id] = Job(self._queries, job_id)
        return job

    def poll_soon(self, *ids: str) -> None:
        """Ask about these jobs soon; with none, about all."""
        self._to_poll.update(ids or self._open)
        self._wake.set()

    def close(self) -> None:
        closed = UnavailableError("the client was closed")
        for job in [*self._open.values(), *(job for job, _ in self._unread.drain())]:
            job._end(closed)

    def _on_progress(self, report: cap_pb2.JobProgress) -> None:
        if job := self._open.get(report.job_id):
            job._report(progress_of(report))

    async def _on_outcomes(self, message: Msg) -> None:
        """Only bundles count: a publisher can direct a reply here, but no reply is a bundle."""
        with suppress(RefusedError, DecodeError):
            for data in packets.parse(message.data).mesh.bundle.packets:
                packet = BusPacket.FromString(data)
                self._on_result(packet.job_result, packet.mesh)

    def _on_result(
        self, result: cap_pb2.JobResult, details: mesh_pb2.Mesh | mesh_pb2.JobState
    ) -> None:
        if result.status not in _ENDED or (job := self._open.pop(result.job_id, None)) is None:
            return
        if result.status == cap_pb2.JOB_STATUS_SUCCEEDED:
            if key := payloads.key_of(result.result_ptr):
                self._unread.put((job, key))
            else:
                job._end(b"null")
            return
        violations = packets.violations_from_wire(details.outcome.violations)
        why = result.error_code, result.error_message, violations
        state = packets.STATE_OF[result.status]
        job._end(RefusedError(*why) if state == "DENIED" else JobFailedError(job.id, state, *why))

    async def read_results(self) -> None:
        while batch := await self._unread.take(READ_ITEMS):
            failure: CapwardError = UnavailableError("the client was closed")
            try:
                read = partial(self._connection.redis.mget, [key for _, key in batch])
                for (job, _), data in zip(batch, await self._connection.stored(read), strict=True):
                    job._end(no_such_job(job.id) if data is None else data)
            except CapwardError as error:
                failure = error
            finally:
                for job, _ in batch:
                    job._end(failure)

    async def poll(self) -> None:
        while True:
            try:
                await asyncio.wait_for(self._wake.wait(), POLL_SECONDS)
            except TimeoutError:
                self.poll_soon()
            self._wake.clear()
            ids, self._to_poll = [each for each in self._to_poll if each in self._open], set()
            unknown, self._unknown = self._unknown, {}
            with suppress(CapwardError):
                while ids:
                    states = await self._queries.states_of(ids[:BATCH_ITEMS])
                    del ids[: len(states)]
                    for state in states:
                        self._on_state(state, unknown.get(state.job_id, time.monotonic()))
            if again := [*ids, *self._unknown]:
                await asyncio.sleep(RETRY_SECONDS)
                self.poll_soon(*again)

    def _on_state(self, state: mesh_pb2.JobState, unknown_since: float) -> None:
        if state.HasField("result"):
            self._on_result(state.result, state)
        elif state.status or state.job_id in self.submitting:
            return
        elif time.monotonic() - unknown_since < UNKNOWN_SECONDS:
            self._unknown[state.job_id] = unknown_since
        elif job := self._open.pop(state.job_id, None):
            job._end(no_such_job(job.id))
