"""A handle on one job."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Final, TypeVar, overload

import msgspec

from capward.client._queries import JobQueries
from capward.errors import CapwardError, Refusal
from capward.mesh.base.backlog import Backlog
from capward.mesh.protocol import packets
from capward.mesh.protocol.packets import Progress
from capward.wire import cap_pb2, mesh_pb2
from capward.wire.packet_pb2 import BusPacket

T = TypeVar("T")

Announcement = tuple[BusPacket, bytes]  # of an outcome, with the output if that is small

PROGRESS_KEPT: Final = 1000  # for a reader that has fallen behind


class Status(msgspec.Struct, frozen=True):
    state: str  # PENDING, DISPATCHED, RUNNING, SUCCEEDED, FAILED, CANCELLED, TIMEOUT or DENIED
    waiting: Refusal | None = None  # why it has no worker yet
    progress: Progress | None = None


def progress_of(message: cap_pb2.JobProgress) -> Progress:
    return Progress(message.percent, message.message, message.step_id)


class Job:
    """Made by a client.

    `tenant` is empty until the mesh has said whose job this is. `replayed` means that the job had
    been submitted before. `warnings` say what a stricter setting would have refused.
    """

    __slots__ = (
        *("__weakref__", "_early", "_ended", "_outcome", "_queries", "_readers"),
        *("id", "replayed", "tenant", "warnings"),
    )

    def __init__(self, queries: JobQueries, job_id: str, tenant: str) -> None:
        self.id = job_id
        self.tenant = tenant
        self.replayed = False
        # Until its receipt is in: the outcomes heard for this id, or None if any may be missed.
        self._early: list[Announcement | None] | None = None
        self.warnings: tuple[Refusal, ...] = ()
        self._queries = queries
        self._outcome: bytes | CapwardError | None = None  # the result's JSON, or why there is none
        self._ended: asyncio.Event | None = None
        self._readers: tuple[Backlog[Progress], ...] = ()

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    @overload
    async def result(self, *, timeout: float | None = None) -> Any: ...
    @overload
    async def result(self, type: type[T], *, timeout: float | None = None) -> T: ...
    async def result(self, type: Any = Any, *, timeout: float | None = None) -> Any:
        """Wait for the job's output, decoded as `type`.

        Raise JobFailedError, RefusedError if the job was refused or is unknown, or TimeoutError,
        after which the job goes on.
        """
        if self._outcome is None:
            self._ended = self._ended or asyncio.Event()
            if timeout is None:
                await self._ended.wait()
            else:
                await asyncio.wait_for(self._ended.wait(), timeout)
        if isinstance(self._outcome, CapwardError):
            raise self._outcome.with_traceback(None)
        return msgspec.json.decode(self._outcome or b"null", type=type)

    async def status(self) -> Status:
        return self._status_of(await self._queries.state_of(self.id, self.tenant))

    async def cancel(self, reason: str = "") -> Status:
        """A job that has ended keeps its state."""
        return self._status_of(await self._queries.cancel(self.id, self.tenant, reason))

    def _status_of(self, state: mesh_pb2.JobState) -> Status:
        self.tenant = self.tenant or state.tenant
        return Status(
            packets.STATE_OF[state.status],
            packets.refused_from_wire(state.waiting).refusal if state.HasField("waiting") else None,
            progress_of(state.progress) if state.HasField("progress") else None,
        )

    async def progress(self) -> AsyncIterator[Progress]:
        """The latest report, and each further one until the job ends."""
        reports: Backlog[Progress] = Backlog(PROGRESS_KEPT)
        self._readers += (reports,)
        try:
            if not self.tenant:
                await self.status()
            await self._queries.subscribe_to_progress()
            last = (await self.status()).progress
            if len(reports):  # these may be older than what was just read
                last = None
            elif last:
                yield last
            if self._outcome is not None:
                reports.close()
            while batch := await reports.take():
                for report in batch:
                    if report != last:
                        last = report
                        yield report
        finally:
            self._readers = tuple(each for each in self._readers if each is not reports)

    def _report(self, progress: Progress) -> None:
        for reader in self._readers:
            reader.put(progress)

    def _end(self, outcome: bytes | CapwardError) -> None:
        if self._outcome is None:
            self._outcome = outcome
            if self._ended:
                self._ended.set()
            for reader in self._readers:
                reader.close()
