"""The dispatcher's keys in Redis. One script makes every change; the rest only reads."""

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

import msgspec
from redis.asyncio import Redis
from redis.exceptions import ResponseError

from capward.errors import CapwardError
from capward.mesh.api.commands import Listing
from capward.mesh.api.dispatcher import DeadLetter, ListJobs
from capward.mesh.base.errors import SetupError
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.connect import redis_client
from capward.mesh.transport import redis_migrations
from capward_dispatcher import script
from capward_dispatcher.jobs import Job
from capward_dispatcher.lifecycle import EventKind
from capward_dispatcher.operations import Answer, Batch, Entry, Event, Request
from capward_dispatcher.script import Keys
from capward_dispatcher.settings import Settings

T = TypeVar("T")

SCAN_ITEMS: Final = 10_000  # looked at for one page of a filtered listing
READ_ITEMS: Final = 200
TOPIC_RESERVE: Final = 1000  # each topic may always fill one part in so many of `max_waiting`


class ScriptError(CapwardError):
    """The script raised, and changed nothing. `job_id` is the stored job at fault, or ""."""

    def __init__(self, cause: str, job_id: str = "") -> None:
        super().__init__(script.with_file_names(cause))
        self.job_id = job_id
        self.is_damaged = cause.endswith("the record is damaged")  # so it is surely at fault


class Slots(msgspec.Struct, frozen=True):
    slots: int
    load: int
    closed: int
    unreachable_at: int = 0


_ENTRY: Final = msgspec.msgpack.Decoder(tuple[int, list[EventKind], list[msgspec.Raw], list[str]])
_STRING_HEADS: Final = {0xD9: 2, 0xDA: 3, 0xDB: 5}  # their lengths in MessagePack; else 1
_ANSWER: Final = msgspec.msgpack.Decoder(Answer)
_JOB: Final = msgspec.msgpack.Decoder(Job)


class JobStore:
    def __init__(
        self,
        redis: Redis,
        settings: Settings,
        report_bug: Callable[[], None],
        clock: Callable[[], int] | None = None,
    ) -> None:
        """`report_bug` is called for a record that cannot be read. Tests set the `clock`."""
        self._redis: Any = redis
        self._script = redis.register_script(script.source())
        self._settings = settings
        self._report_bug = report_bug
        self._clock = clock

    @property
    def primary(self) -> str:
        return redis_client.primary_of(self._redis)

    async def open(self) -> None:
        await redis_migrations.migrate(self._redis, Keys.format, script.MIGRATIONS)

    async def run(
        self, run_id: str, batch: Batch
    ) -> tuple[Entry | None, Entry | None, Answer | None]:
        """The second entry sends the placed jobs.

        There is no answer if this run was made before, and its reply was lost.
        """
        settings = self._settings
        request = Request(
            *msgspec.structs.astuple(batch),
            id=run_id,
            placed_id=f"{run_id}p",
            time=rfc3339(now_ms()),
            retention_ms=max(1, int(settings.retention_seconds * 1000)),
            max_waiting=settings.max_waiting,
            topic_reserve=max(1, settings.max_waiting // TOPIC_RESERVE),
            fails_over=settings.fails_over,
            now=self._clock() if self._clock else None,
        )
        try:
            entry, placed, packed = await self._script(args=[msgspec.msgpack.encode(request)])
        except ResponseError as error:
            match str(error).split(" ", 2):
                case ["JOB", job_id, cause]:
                    raise ScriptError(f"job {job_id}: {cause}", job_id) from None
                case ["BUG", *_]:
                    raise ScriptError(str(error)) from None
                case ["FORMAT", found]:
                    raise SetupError(
                        f"another release has moved the jobs to format {found}"
                    ) from None
            raise
        answer = _ANSWER.decode(packed) if packed else None
        return self._entry(request.id, entry), self._entry(request.placed_id, placed), answer

    def _job(self, data: bytes | memoryview | None) -> Job | None:
        """One that cannot be read costs only itself."""
        try:
            return _JOB.decode(data) if data else None
        except (msgspec.DecodeError, UnicodeError):
            self._report_bug()
            return None

    def _entry(self, entry_id: str, data: bytes | None) -> Entry | None:
        """Lua wraps each packed job as a string, though it is no text."""
        if not data:
            return None
        try:
            at_ms, kinds, texts, codes = _ENTRY.decode(data)
        except (
            msgspec.DecodeError,
            UnicodeError,
        ):  # or it would hold up the others for ever
            self._report_bug()
            return None
        views = [memoryview(text) for text in texts]
        jobs = [self._job(view[_STRING_HEADS.get(view[0], 1) :]) for view in views]
        events = zip(kinds, jobs, codes, strict=True)
        return Entry(entry_id, at_ms, [Event(kind, job, code) for kind, job, code in events if job])

    async def entry(self, entry_id: str) -> Entry | None:
        return self._entry(entry_id, await self._redis.hget(Keys.outbox, entry_id))

    async def jobs(self, ids: Sequence[str]) -> list[Job | None]:
        found = await self._redis.mget([Keys.job + each for each in ids]) if ids else []
        return [job if job and job.state else None for job in map(self._job, found)]

    async def worker_ids(self) -> set[str]:
        return {each.decode() for each in await self._redis.hkeys(Keys.workers)}

    async def slots(self, ids: Sequence[str]) -> list[Slots | None]:
        found = await self._redis.hmget(Keys.workers, ids) if ids else []
        return [msgspec.msgpack.decode(data, type=Slots) if data else None for data in found]

    async def samples(self, topic: str) -> list[Job]:
        ids = await self._redis.lrange(Keys.samples + topic, 0, script.SAMPLES - 1)
        return [job for job in await self.jobs([each.decode() for each in ids]) if job]

    async def list_jobs(self, query: ListJobs) -> Listing[Job]:
        def wanted(data: bytes) -> Job | None:
            if not (job := self._job(data)) or not job.state:
                return None
            fits = query.state in ("", job.shown_state) and query.topic in ("", job.topic)
            return job if fits and query.worker in ("", job.worker) else None

        return await self._page(Keys.index, Keys.job, query.limit, query.cursor, wanted)

    async def list_letters(self, limit: int, cursor: int | None) -> Listing[DeadLetter]:
        decode = msgspec.json.Decoder(DeadLetter).decode
        return await self._page(Keys.letters, Keys.letter, limit, cursor, decode)

    async def has_letter(self, job_id: str) -> bool:
        return bool(await self._redis.exists(Keys.letter + job_id))

    async def _page(
        self,
        index: str,
        prefix: str,
        limit: int,
        cursor: int | None,
        wanted: Callable[[bytes], T | None],
    ) -> Listing[T]:
        items: list[T] = []
        for _ in range(SCAN_ITEMS // READ_ITEMS):
            start = "+inf" if cursor is None else f"({cursor}"
            page = await self._redis.zrevrangebyscore(
                index, start, "-inf", 0, READ_ITEMS, withscores=True
            )
            if not page:
                return Listing(items)
            found = await self._redis.mget([prefix + name.decode() for name, _ in page])
            for (_, score), data in zip(page, found, strict=True):
                if data and (item := wanted(data)):
                    if len(items) == limit:
                        return Listing(items, cursor)
                    items.append(item)
                cursor = int(score)
        return Listing(items, cursor)

    async def count_waiting(self) -> dict[str, int]:
        found = await self._redis.hgetall(Keys.waiting)
        return {topic.decode(): int(count) for topic, count in found.items()}
