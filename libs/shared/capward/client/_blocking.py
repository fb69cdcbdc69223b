"""The client for code without asyncio. It runs `Client` in a thread, and is thread-safe."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar, Unpack, overload

from capward.client._client import Client
from capward.client._fleet import Fleet
from capward.client._job import Job, Status
from capward.errors import Refusal, RefusedError, UnavailableError
from capward.mesh.connect.submitting import Options
from capward.mesh.protocol.packets import Progress
from capward.mesh.protocol.workers import WorkerSnapshot

T = TypeVar("T")


class _LoopThread:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="capward", daemon=True)
        self._thread.start()

    def __call__(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop is None:
            work.close()
            raise UnavailableError("the client is not open. Use it in a `with` block.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def call(self, function: Callable[[], T]) -> T:
        async def run() -> T:
            return function()

        return self(run())

    def stop(self) -> None:
        async def finish_calls() -> None:  # let other threads' calls see that the client has closed
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=0.5)
            for task in others:
                task.cancel()

        if loop := self._loop:
            self(finish_calls())
            self._loop = None
            loop.call_soon_threadsafe(loop.stop)
            self._thread.join()
            loop.close()


class BlockingJob:
    """`Job`, without `await`."""

    def __init__(self, job: Job, run: _LoopThread) -> None:
        self.id = job.id
        self.replayed = job.replayed
        self.warnings: tuple[Refusal, ...] = job.warnings
        self._job = job
        self._run = run

    def __repr__(self) -> str:
        return f"BlockingJob({self.id!r})"

    @property
    def tenant(self) -> str:
        return self._job.tenant

    @overload
    def result(self, *, timeout: float | None = None) -> Any: ...
    @overload
    def result(self, type: type[T], *, timeout: float | None = None) -> T: ...
    def result(self, type: Any = Any, *, timeout: float | None = None) -> Any:
        return self._run(self._job.result(type, timeout=timeout))

    def status(self) -> Status:
        return self._run(self._job.status())

    def cancel(self, reason: str = "") -> Status:
        return self._run(self._job.cancel(reason))

    def progress(self) -> Iterator[Progress]:
        reports = self._job.progress()

        async def following() -> Progress | None:
            return await anext(reports, None)

        while report := self._run(following()):
            yield report


class BlockingFleet:
    """`Fleet`, without `await`."""

    def __init__(self, fleet: Fleet, run: _LoopThread) -> None:
        self._fleet = fleet
        self._run = run

    @property
    def workers(self) -> Mapping[str, WorkerSnapshot]:
        return self._run.call(lambda: dict(self._fleet.workers))

    @property
    def stale(self) -> bool:
        return self._fleet.stale

    def changed(self, timeout: float | None = None) -> None:
        self._run(asyncio.wait_for(self._fleet.changed(), timeout))


class BlockingClient:
    """`Client`, without `await`. Use as `with BlockingClient() as client`."""

    def __init__(
        self,
        nats_url: str | None = None,
        redis_url: str | None = None,
        *,
        api_key: str | None = None,
        name: str = "capward-client",
        timeout: float = 30.0,
    ) -> None:
        self._client = Client(nats_url, redis_url, api_key=api_key, name=name, timeout=timeout)
        self._run = _LoopThread()

    def __enter__(self) -> Self:
        self._run.start()
        try:
            self._run(self._client.__aenter__())
        except BaseException:
            self._run.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._run(self._client.__aexit__())
        finally:
            self._run.stop()

    def submit(self, topic: str, payload: Any, **options: Unpack[Options]) -> BlockingJob:
        return BlockingJob(self._run(self._client.submit(topic, payload, **options)), self._run)

    def submit_many(
        self, topic: str, payloads: Iterable[Any], **options: Unpack[Options]
    ) -> list[BlockingJob | RefusedError]:
        answers = self._run(self._client.submit_many(topic, list(payloads), **options))
        return [BlockingJob(each, self._run) if isinstance(each, Job) else each for each in answers]

    def job(self, job_id: str, *, tenant: str | None = None) -> BlockingJob:
        job = self._run.call(lambda: self._client.job(job_id, tenant=tenant))
        return BlockingJob(job, self._run)

    def fleet(self) -> BlockingFleet:
        return BlockingFleet(self._run(self._client.fleet()), self._run)
