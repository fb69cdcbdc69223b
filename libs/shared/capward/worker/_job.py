"""What a handler sees of its job, and how it says that the job failed."""

import asyncio
import hashlib
import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Unpack

from capward.errors import CapwardError, Code, RefusedError
from capward.mesh.base.units import KIB
from capward.mesh.connect import submitting
from capward.mesh.connect.submitting import Options, Submitter
from capward.mesh.protocol import packets
from capward.mesh.protocol.limits import CHILD_BYTES, MESSAGE_CHARS, NAME_CHARS
from capward.mesh.protocol.names import DEFAULT_TENANT
from capward.wire.packet_pb2 import BusPacket


def truncated(value: object, limit: int) -> str:
    return str(value)[:limit].encode(errors="replace").decode()


class _Failure(CapwardError):
    def __init__(self, message: str, code: str = Code.WORKER_FAILED) -> None:
        super().__init__(message)
        self.code = code


class RetryableError(_Failure):
    """Raise this to have the job tried again, after a delay, while its topic has retries left."""


class FinalError(_Failure):
    """Raise this to fail the job for good. The submitter sees the message and the code."""


class CancelledError(BaseException):
    """Raised in a blocking handler by `Job.check`. Async handlers get asyncio's own."""


class JobChannels(NamedTuple):
    """What a job's methods use of the worker that runs it."""

    loop: asyncio.AbstractEventLoop
    children: Submitter
    progress: dict["Job", tuple[int, str, str]]  # each job's latest report, until it is sent


class Job:
    """One attempt. A handler gets it by taking a second parameter."""

    __slots__ = (
        *("_attempt_id", "_children", "_due", "_packet", "_channels", "_stop", "_task"),
        *("_thread", "id", "topic"),
    )

    def __init__(self, channels: JobChannels, packet: BusPacket) -> None:
        request = packet.job_request
        self.id: str = request.job_id
        self.topic: str = request.topic
        self._channels = channels
        self._packet = packet
        self._attempt_id: str = request.dispatch.dispatch_id or packet.trace_id
        left_ms = packet.mesh.attempt.time_left_ms or request.budget.deadline_ms
        self._due = time.monotonic() + left_ms / 1000 if left_ms else float("inf")
        self._stop = ""  # the state to report, once it has been told to stop
        self._task: asyncio.Task[None] | None = None  # while an async handler runs
        self._thread: threading.Event | None = None  # for a blocking one: set to stop it
        self._children: Counter[str] | None = None

    def __repr__(self) -> str:
        return f"Job({self.id!r}, {self.topic!r})"

    @property
    def attempt(self) -> int:
        """1 for the first."""
        return self._packet.job_request.dispatch.attempt or 1

    @property
    def trace_id(self) -> str:
        return self._packet.mesh.attempt.job_trace_id or self._packet.trace_id

    @property
    def tenant(self) -> str:
        """Whose job it is. The mesh sets this from the submitter's login."""
        return self._packet.job_request.tenant_id or DEFAULT_TENANT

    @property
    def labels(self) -> Mapping[str, str]:
        return dict(self._packet.job_request.labels)

    @property
    def time_left(self) -> float:
        """Seconds until the topic's timeout or the job's deadline."""
        return max(0.0, self._due - time.monotonic())

    @property
    def cancelled(self) -> bool:
        """Whether it was cancelled or has run out of time. Its result would not count."""
        return bool(self._stop)

    def check(self, wait: float = 0) -> None:
        """Raise CancelledError if the job is cancelled. A blocking handler can `wait` to sleep."""
        if wait and self._thread:
            self._thread.wait(wait)
        if self._stop:
            raise CancelledError

    def progress(self, percent: float, message: str = "", step: str = "") -> None:
        """Report progress, from any thread. Reports in quick succession are thinned out."""
        words = truncated(message, MESSAGE_CHARS), truncated(step, NAME_CHARS)
        self._channels.progress[self] = (max(0, min(100, int(percent))), *words)

    async def submit(self, topic: str, payload: Any, **options: Unpack[Options]) -> str:
        """Submit a child job and return its id, or raise RefusedError.

        Another attempt that submits the same child gets the same id, and no second job.
        """
        data = submitting.encode(payload)
        if len(data) > CHILD_BYTES:
            limit = f"{CHILD_BYTES // KIB} KiB"
            message = f"a child job's payload may have {limit}, not {len(data)} bytes"
            raise RefusedError(Code.PAYLOAD_TOO_LARGE, message)
        defaults: Options = {"job_id": self._child_id(topic, data), "trace_id": self.trace_id}
        item = submitting.item_for(topic, defaults | options)
        item.request.parent_job_id = self.id
        receipt = await self._channels.children.submit(item, data)
        if receipt.HasField("refusal"):
            raise packets.refused_from_wire(receipt.refusal)
        return receipt.job_id

    def submit_blocking(self, topic: str, payload: Any, **options: Unpack[Options]) -> str:
        """`submit`, for a blocking handler."""
        if self._thread is None:
            raise RuntimeError("in an async handler, use `await job.submit(...)`")
        work = self.submit(topic, payload, **options)
        return asyncio.run_coroutine_threadsafe(work, self._channels.loop).result()

    def _child_id(self, topic: str, data: bytes) -> str:
        digest = hashlib.sha256(f"{self.id} {topic} ".encode() + data).hexdigest()[:32]
        self._children = self._children or Counter()
        self._children[digest] += 1
        return f"{digest}-{self._children[digest]}"

    def _interrupt(self, state: str) -> None:
        if not self._stop:
            self._stop = state
            if self._task:
                self._task.cancel()
            elif self._thread:
                self._thread.set()
