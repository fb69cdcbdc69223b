"""A running worker: jobs in, handlers run, heartbeats out, and an orderly stop."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from nats.aio.msg import Msg
from nats.errors import Error as NatsError

from capward.errors import CapwardError, Code, RefusedError, UnavailableError
from capward.mesh.base.backlog import Backlog
from capward.mesh.base.tasks import end
from capward.mesh.connect import submitting, worker_settings
from capward.mesh.connect.connection import Connection, Logins
from capward.mesh.connect.submitting import Submitter
from capward.mesh.protocol import packets, payloads, subjects
from capward.mesh.protocol.workers import DRAINING, STOPPED
from capward.worker._handlers import Ending, Handler, log
from capward.worker._job import Job
from capward.worker._presence import Presence, Profile
from capward.worker._results import Results

if TYPE_CHECKING:
    from capward.mesh.connect.enrolment import Trust
    from capward.worker._session import Session

TICK_SECONDS: Final = 0.1  # for deadlines and progress
DRAIN_NOTICE_SECONDS: Final = 1.0
CHILD_SECONDS: Final = 30.0


class Runtime:
    def __init__(
        self, profile: Profile, logins: Logins, handlers: dict[str, Handler], trust: "Trust | None"
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self._profile = profile
        self._handlers = handlers
        self._connection = Connection(
            logins,
            profile.id,
            log,
            **worker_settings.nats_login(logins.nats, profile.id, profile.token),
        )
        self._presence = Presence(profile, handlers)
        self._results = Results(self._connection, self._presence, self._on_sent)
        self.children = Submitter(
            self._connection, subjects.CHILD_SUBMIT, self._presence.envelope, CHILD_SECONDS
        )
        self._session: Session | None = None
        if trust:
            from capward.worker import _session  # cryptography is slow to import

            self._session = _session.Session(trust, self._connection, self._presence)
            self._presence.seal = self.children.seal = self._session.seal
            self._presence.token = ""  # the long-lived one is for the broker alone
        self._threads = ThreadPoolExecutor(profile.concurrency, "capward-job")
        self._jobs: dict[str, Job] = {}  # by attempt, until the result is on its way
        self._arrived: Backlog[Job] = Backlog(1 << 24)
        self._attempts: set[asyncio.Task[None]] = set()
        self._progress: dict[Job, tuple[int, str, str]] = {}
        self._beat_now = asyncio.Event()
        self._connection.on_gap = self._on_gap

    async def serve(self, stop: asyncio.Event) -> None:
        tasks = [asyncio.create_task(self._live(stop))]
        try:
            loops = [self._load(), self._results.run(), self._results.tend(), self._tick()]
            loops.append(self.children.run(may_store=False))
            tasks += map(asyncio.create_task, loops)
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for job in self._jobs.values():
                job._interrupt("CANCELLED")
            for task in self._attempts:
                task.cancel()
            await end(tasks, patience=1)  # `_live` has tasks of its own to end
            self._threads.shutdown(wait=False, cancel_futures=True)
            await self._connection.close()

    async def _live(self, stop: asyncio.Event) -> None:
        opening, stopped = asyncio.create_task(self._open()), asyncio.create_task(stop.wait())
        beating: list[asyncio.Task[Any]] = []
        try:
            await asyncio.wait([opening, stopped], return_when=asyncio.FIRST_COMPLETED)
            if not opening.done():
                return
            opening.result()
            loops = [self._beat(), *([self._session.keep()] if self._session else [])]
            beating += map(asyncio.create_task, loops)
            done, _ = await asyncio.wait([*beating, stopped], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            await self._drain()
        finally:
            await end([opening, stopped, *beating])

    async def _open(self) -> None:
        connection, worker_id = self._connection, self._profile.id
        await connection.open(patient=True)
        await connection.stored(
            partial(connection.redis.get, f"{payloads.INPUT}-")
        )  # is it our login?
        if self._session:
            await self._session.establish()
        self._inbox = await connection.nats.subscribe(
            subjects.worker_jobs(worker_id), cb=self._on_job
        )
        await connection.nats.subscribe(subjects.worker_control(worker_id), cb=self._on_control)
        log.info(
            "%s serves %s in pool %s", worker_id, ", ".join(self._handlers), self._profile.pool
        )

    async def _drain(self) -> None:
        """Jobs that were on their way are run. Later ones bounce, which costs them no attempt."""
        log.info("stopping; %d running", len(self._jobs))
        self._presence.state = DRAINING
        self._beat_now.set()
        patience = time.monotonic() + DRAIN_NOTICE_SECONDS
        while not self._presence.drain_is_known and time.monotonic() < patience:
            await asyncio.sleep(0.01)
        await asyncio.sleep(TICK_SECONDS)  # dispatchers hear of it just after we do
        if self._connection.nats.is_connected:
            with suppress(NatsError):
                await self._inbox.drain()
        while self._jobs or (self._results.unsettled and not await self._results.settle()):
            await asyncio.sleep(0.02)
        while self._results.receipts.worth_waiting_for:
            await asyncio.sleep(0.02)
        self._presence.state = STOPPED
        with suppress(NatsError):
            await self._connection.nats.publish(subjects.HEARTBEAT, self._presence.heartbeat(0))
            await self._connection.round_trip()

    def _on_gap(self) -> None:
        self._presence.wants_handshake = True
        self._beat_now.set()

    async def _beat(self) -> None:
        nats, presence = self._connection.nats, self._presence
        while not nats.is_closed:
            self._beat_now.clear()
            if nats.is_connected:
                with suppress(NatsError):
                    await self._results.catch_up()
                    if presence.wants_handshake:
                        presence.wants_handshake = False
                        await nats.publish(subjects.HANDSHAKE, presence.handshake())
                    # The mesh gives up the attempts of an idle worker.
                    active = len(self._jobs) or min(1, len(self._results.receipts.awaited))
                    await nats.publish(subjects.HEARTBEAT, presence.heartbeat(active))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._beat_now.wait(), self._profile.heartbeat_seconds)
        raise UnavailableError("NATS closed the connection for good")

    async def _on_job(self, message: Msg) -> None:
        with suppress(RefusedError):
            packet = packets.parse(message.data)
            if self._session and not self._session.is_from_mesh(packet, message.data):
                log.error("dropped a job that no pinned key has signed; see `capward trust pin`")
                return
            for each in [*map(packets.parse, packet.mesh.bundle.packets)] or [packet]:
                job = Job(self, each)
                if job.id and self._jobs.setdefault(job._attempt_id, job) is job:
                    self._arrived.put(job)

    async def _on_control(self, message: Msg) -> None:
        with suppress(RefusedError):
            packet = packets.parse(message.data)
            if packet.mesh.HasField("notice"):
                self._presence.heed(packet.mesh.notice)
            elif packet.HasField("job_cancel"):
                await asyncio.sleep(0)  # the job itself may be just ahead, on its own subject
                if job := self._jobs.get(packet.job_cancel.dispatch.dispatch_id):
                    job._interrupt("CANCELLED")

    def _on_sent(self, job: Job) -> None:
        del self._jobs[job._attempt_id]

    async def _load(self) -> None:
        while jobs := await self._arrived.take():
            keys = [job._key for job in jobs]
            cause = "the payload is gone"
            try:
                found = await self._connection.stored(partial(self._connection.redis.mget, keys))
            except CapwardError as error:
                found, cause = [None] * len(jobs), str(error)
            for job, data in zip(jobs, found, strict=True):
                handler = self._handlers.get(job.topic)
                if handler and data is not None:
                    task = self.loop.create_task(self._attempt(handler, job, data))
                    self._attempts.add(task)
                    continue
                why = (
                    (Code.PAYLOAD_MISSING, cause) if handler else (Code.TOPIC_NOT_READY, job.topic)
                )
                self._results.finished.put((job, Ending("FAILED_RETRYABLE", b"", *why), 0))

    async def _attempt(self, handler: Handler, job: Job, data: bytes) -> None:
        started, task = time.monotonic(), asyncio.current_task()
        try:
            job.check()
            arguments = handler.arguments(data, job)
            if handler.blocks:
                job._thread = threading.Event()
                value: Any = await self.loop.run_in_executor(
                    self._threads, handler.call_blocking, arguments
                )
            else:
                job._task = task
                value = await handler.function(*arguments)
            # Output that no longer counts must not overwrite a later attempt's.
            ending = (
                Ending(job._stop) if job._stop else Ending("SUCCEEDED", submitting.encode(value))
            )
        except BaseException as error:  # a handler's sys.exit() ends its job, not the worker
            ending = Ending(job._stop) if job._stop else handler.failure(error, job)
        job._task = None
        self._attempts.discard(task)
        if self._progress and job in self._progress:
            await self._send_progress(job)
        self._results.finished.put((job, ending, int(1000 * (time.monotonic() - started))))

    def report(self, job: Job, progress: tuple[int, str, str]) -> None:
        self._progress[job] = progress

    async def _send_progress(self, job: Job) -> None:
        if (progress := self._progress.pop(job, None)) and self._connection.nats.is_connected:
            with suppress(NatsError):
                packet = self._presence.envelope(job._attempt_id)
                said = packet.job_progress
                said.job_id = job.id
                said.percent, said.message, said.step_id = progress
                await self._connection.nats.publish(subjects.PROGRESS, self._presence.seal(packet))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            for job in self._jobs.values():
                if job._due <= now:
                    job._interrupt("TIMEOUT")
            for job in list(self._progress):
                await self._send_progress(job)
