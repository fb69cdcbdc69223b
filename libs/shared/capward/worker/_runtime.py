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
from capward.worker._announcer import Announcer, WorkerConfig
from capward.worker._handlers import Handler, Outcome, log
from capward.worker._job import Job, JobChannels
from capward.worker._results import ResultSender

if TYPE_CHECKING:
    from capward.mesh.connect.enrolment import Trust
    from capward.worker._session import Session

TICK_SECONDS: Final = 0.1  # for deadlines and progress
DRAIN_NOTICE_SECONDS: Final = 1.0
CHILD_SECONDS: Final = 30.0


async def _until_one_ends(*tasks: "asyncio.Task[Any]") -> None:
    """Raise what that task raised."""
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()


class Runtime:
    def __init__(
        self,
        config: WorkerConfig,
        logins: Logins,
        handlers: dict[str, Handler],
        trust: "Trust | None",
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._config = config
        self._handlers = handlers
        login = worker_settings.nats_login(logins.nats, config.id, config.token)
        self._connection = Connection(logins, config.id, log, **login)
        self._announcer = Announcer(config, handlers)
        self._results = ResultSender(self._connection, self._announcer, self._on_sent)
        self._children = Submitter(
            self._connection, subjects.CHILD_SUBMIT, self._announcer.envelope, CHILD_SECONDS
        )
        self._session: Session | None = None
        if trust:
            from capward.worker import _session  # cryptography is slow to import

            self._session = _session.Session(trust, self._connection, self._announcer)
            self._announcer.serialize = self._children.serialize = self._session.sign
            self._announcer.token = ""  # the long-lived token is only for the NATS login
        self._threads = ThreadPoolExecutor(config.concurrency, "capward-job")
        self._jobs: dict[str, Job] = {}  # by attempt, until the result is on its way
        self._arrived: Backlog[Job] = Backlog(1 << 24)
        self._attempts: set[asyncio.Task[None]] = set()
        self._progress: dict[Job, tuple[int, str, str]] = {}
        self._channels = JobChannels(self._loop, self._children, self._progress)
        self._heartbeat_now = asyncio.Event()
        self._connection.on_missed_messages = self._on_missed_messages

    async def serve(self, stop: asyncio.Event) -> None:
        loops = [
            self._run_until_stopped(stop),
            self._start_attempts(),
            self._results.run(),
            self._results.resend_unconfirmed(),
            self._check_running_jobs(),
            self._children.run(may_use_redis=False),
        ]
        tasks = [asyncio.create_task(each) for each in loops]
        try:
            await _until_one_ends(*tasks)
        finally:
            for job in self._jobs.values():
                job._interrupt("CANCELLED")
            for task in self._attempts:
                task.cancel()
            await end(tasks, patience=1)  # the first task has tasks of its own to end
            self._threads.shutdown(wait=False, cancel_futures=True)
            await self._connection.close()

    async def _run_until_stopped(self, stop: asyncio.Event) -> None:
        opening, stopped = asyncio.create_task(self._open()), asyncio.create_task(stop.wait())
        background: list[asyncio.Task[Any]] = []
        try:
            await _until_one_ends(opening, stopped)
            if not opening.done():
                return
            background.append(asyncio.create_task(self._send_heartbeats()))
            if self._session:
                background.append(asyncio.create_task(self._session.keep_renewed()))
            await _until_one_ends(*background, stopped)
            await self._drain()
        finally:
            await end([opening, stopped, *background])

    async def _open(self) -> None:
        connection, worker_id = self._connection, self._config.id
        await connection.open(wait_forever=True)
        await connection.stored(partial(connection.redis.get, f"{payloads.INPUT}-"))  # checks login
        if self._session:
            await self._session.establish()
        subscribe = connection.nats.subscribe
        self._inbox = await subscribe(subjects.worker_jobs(worker_id), cb=self._on_job)
        await subscribe(subjects.worker_control(worker_id), cb=self._on_control)
        log.info("%s serves %s in pool %s", worker_id, ", ".join(self._handlers), self._config.pool)

    async def _drain(self) -> None:
        """Run the jobs already sent here. The mesh moves later ones, at no cost in attempts."""
        log.info("stopping; %d running", len(self._jobs))
        self._announcer.state = DRAINING
        self._heartbeat_now.set()
        deadline = time.monotonic() + DRAIN_NOTICE_SECONDS
        while not self._announcer.drain_is_known and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        await asyncio.sleep(TICK_SECONDS)  # dispatchers hear of it just after we do
        if self._connection.nats.is_connected:
            with suppress(NatsError):
                await self._inbox.drain()
        while self._jobs or (
            self._results.unconfirmed and not await self._results.confirm_delivery()
        ):
            await asyncio.sleep(0.02)
        while self._results.receipts.worth_waiting_for:
            await asyncio.sleep(0.02)
        self._announcer.state = STOPPED
        with suppress(NatsError):
            await self._connection.nats.publish(subjects.HEARTBEAT, self._announcer.heartbeat(0))
            await self._connection.round_trip()

    def _on_missed_messages(self) -> None:
        self._announcer.wants_handshake = True
        self._heartbeat_now.set()

    async def _send_heartbeats(self) -> None:
        nats, announcer = self._connection.nats, self._announcer
        while not nats.is_closed:
            self._heartbeat_now.clear()
            if nats.is_connected:
                with suppress(NatsError):
                    await self._results.resend_after_reconnect()
                    if announcer.wants_handshake:
                        announcer.wants_handshake = False
                        await nats.publish(subjects.HANDSHAKE, announcer.handshake())
                    # The mesh takes an idle worker's jobs as lost, so awaited receipts count.
                    active = len(self._jobs) or min(1, len(self._results.receipts.awaited))
                    await nats.publish(subjects.HEARTBEAT, announcer.heartbeat(active))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._heartbeat_now.wait(), self._config.heartbeat_seconds)
        raise UnavailableError("NATS closed the connection for good")

    async def _on_job(self, message: Msg) -> None:
        with suppress(RefusedError):
            packet = packets.parse(message.data)
            if self._session and not self._session.is_from_mesh(packet, message.data):
                log.error("dropped a job that no pinned key has signed; see `capward trust pin`")
                return
            for each in [*map(packets.parse, packet.mesh.bundle.packets)] or [packet]:
                job = Job(self._channels, each)
                if job.id and self._jobs.setdefault(job._attempt_id, job) is job:
                    self._arrived.put(job)

    async def _on_control(self, message: Msg) -> None:
        with suppress(RefusedError):
            packet = packets.parse(message.data)
            if packet.mesh.HasField("notice"):
                self._announcer.on_notice(packet.mesh.notice)
            elif packet.HasField("job_cancel"):
                await asyncio.sleep(0)  # the job itself may be just ahead, on its own subject
                if job := self._jobs.get(packet.job_cancel.dispatch.dispatch_id):
                    job._interrupt("CANCELLED")

    def _on_sent(self, job: Job) -> None:
        del self._jobs[job._attempt_id]

    async def _start_attempts(self) -> None:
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
                    self._attempts.add(self._loop.create_task(self._attempt(handler, job, data)))
                    continue
                why = Code.PAYLOAD_MISSING, cause
                if not handler:
                    why = Code.TOPIC_NOT_READY, job.topic
                self._results.finished.put((job, Outcome("FAILED_RETRYABLE", b"", *why), 0))

    async def _attempt(self, handler: Handler, job: Job, data: bytes) -> None:
        started, task = time.monotonic(), asyncio.current_task()
        try:
            job.check()
            arguments = handler.arguments(data, job)
            if handler.blocks:
                job._thread = threading.Event()
                value: Any = await self._loop.run_in_executor(
                    self._threads, handler.call_blocking, arguments
                )
            else:
                job._task = task
                value = await handler.function(*arguments)
            # Output that no longer counts must not overwrite a later attempt's.
            outcome = (
                Outcome(job._stop) if job._stop else Outcome("SUCCEEDED", submitting.encode(value))
            )
        except BaseException as error:  # a handler's sys.exit() ends its job, not the worker
            outcome = Outcome(job._stop) if job._stop else handler.failure(error, job)
        job._task = None
        self._attempts.discard(task)
        if self._progress and job in self._progress:
            await self._send_progress(job)
        self._results.finished.put((job, outcome, int(1000 * (time.monotonic() - started))))

    async def _send_progress(self, job: Job) -> None:
        if (progress := self._progress.pop(job, None)) and self._connection.nats.is_connected:
            with suppress(NatsError):
                packet = self._announcer.envelope(job._attempt_id)
                report = packet.job_progress
                report.job_id = job.id
                report.percent, report.message, report.step_id = progress
                data = self._announcer.serialize(packet)
                await self._connection.nats.publish(subjects.PROGRESS, data)

    async def _check_running_jobs(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            for job in self._jobs.values():
                if job._due <= now:
                    job._interrupt("TIMEOUT")
            for job in list(self._progress):
                await self._send_progress(job)
