"""The dispatcher's keys in Redis. One script makes every change; the rest only reads."""

from collections import Counter
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, Final, TypeVar

import msgspec
from redis.asyncio import Redis

from capward.errors import Refusal
from capward.mesh.api.commands import Listing
from capward.mesh.api.dispatcher import DeadLetter, ListJobs
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.connect import redis_client
from capward.mesh.protocol.limits import PAYLOAD_BYTES
from capward.mesh.transport import redis_migrations
from capward_dispatcher.jobs import Job
from capward_dispatcher.settings import Settings

T = TypeVar("T")
Op = tuple[str, Any]  # a function in the script's `ops`, and its argument

FORMAT_VERSION: Final = 1
LEASE_SECONDS: Final = 3.0  # then another replica finishes an outbox entry
SCAN_ITEMS: Final = 10_000  # looked at for one page of a filtered listing
SAMPLES: Final = 100
READ_ITEMS: Final = 200
_PARTS: Final = (
    *("store", "slots", "jobs", "admission", "reports", "workers", "time", "schedule", "main"),
)


class Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where one lane's jobs may go, and on what terms."""

    crews: list[str]
    timeout: int = 0  # milliseconds
    retries: int = -1
    checked: bool = False  # the validator has to see the output
    refusal: Refusal | None = None  # the topic takes no jobs any more
    placed: bool = False  # the topic names a policy


class Event(msgspec.Struct, frozen=True, gc=False):
    kind: str
    job: Job  # as it stood at that moment
    code: str


class Entry(msgspec.Struct, frozen=True):
    """What one run left to be recorded and announced."""

    id: str
    at_ms: int
    events: list[Event]

    def jobs(self, kind: str) -> list[Job]:
        return [event.job for event in self.events if event.kind == kind]


class Answer(msgspec.Struct, frozen=True, array_like=True):
    replies: list[Any]  # one for each operation; False for none
    lanes: list[str]  # those in which jobs still wait
    refusals: list[tuple[str, int]]
    more: bool  # it stopped at a limit


class Slots(msgspec.Struct, frozen=True):
    slots: int
    load: int
    closed: int
    deaf: int = 0


_ENTRY: Final = msgspec.msgpack.Decoder(tuple[int, list[str], list[msgspec.Raw], list[str]])
_STRING_HEADS: Final = {0xD9: 2, 0xDA: 3, 0xDB: 5}  # their lengths in MessagePack; else 1
_ANSWER: Final = msgspec.msgpack.Decoder(Answer)
_JOB: Final = msgspec.msgpack.Decoder(Job)


def _entry(entry_id: str, data: bytes | None) -> Entry | None:
    """Lua wraps each packed job as a string, though it is no text."""
    if not data:
        return None
    at_ms, kinds, texts, codes = _ENTRY.decode(data)
    views = [memoryview(text) for text in texts]
    jobs = [_JOB.decode(view[_STRING_HEADS.get(view[0], 1) :]) for view in views]
    return Entry(entry_id, at_ms, list(map(Event, kinds, jobs, codes)))


def _script() -> str:
    folder = files("capward_dispatcher") / "lua"
    return "\n".join(["#!lua", *((folder / f"{part}.lua").read_text() for part in _PARTS)])


class Ledger:
    def __init__(self, redis: Redis, settings: Settings) -> None:
        self._redis: Any = redis
        self._script = redis.register_script(_script())
        self._terms = {
            "retention": max(1, int(settings.retention_seconds * 1000)),
            "lease": int(LEASE_SECONDS * 1000),
            "max_waiting": settings.max_waiting,
            "payload_bytes": PAYLOAD_BYTES,
            "fails_over": settings.fails_over,
        }

    @property
    def primary(self) -> str:
        return redis_client.primary_of(self._redis)

    async def open(self) -> None:
        await redis_migrations.migrate(self._redis, "dispatch:format")

    async def run(
        self, run_id: str, ops: list[Op], plans: dict[str, Plan]
    ) -> tuple[Entry | None, Entry | None, Answer | None]:
        """The second entry sends the placed jobs.

        There is no answer if this run was made before, and its reply was lost.
        """
        now, placed_id = now_ms(), f"{run_id}p"
        run = {"id": run_id, "placed_id": placed_id, "now": now, "time": rfc3339(now)}
        data = msgspec.msgpack.encode({**run, "ops": ops, "plans": plans, **self._terms})
        entry, placed, packed = await self._script(args=[data])
        answer = _ANSWER.decode(packed) if packed else None
        return _entry(run_id, entry), _entry(placed_id, placed), answer

    async def entry(self, entry_id: str) -> Entry | None:
        return _entry(entry_id, await self._redis.hget("dispatch:outbox", entry_id))

    async def jobs(self, ids: Sequence[str]) -> list[Job | None]:
        found = await self._redis.mget([f"job:{each}" for each in ids]) if ids else []
        decoded = (_JOB.decode(data) if data else None for data in found)
        return [job if job and job.state else None for job in decoded]

    async def slots(self, ids: Sequence[str]) -> list[Slots | None]:
        found = await self._redis.hmget("dispatch:workers", ids) if ids else []
        return [msgspec.msgpack.decode(data, type=Slots) if data else None for data in found]

    async def recent(self, topic: str) -> list[Job]:
        ids = await self._redis.lrange(f"dispatch:recent:{topic}", 0, SAMPLES - 1)
        return [job for job in await self.jobs([each.decode() for each in ids]) if job]

    async def list_jobs(self, query: ListJobs) -> Listing[Job]:
        def wanted(data: bytes) -> Job | None:
            job = _JOB.decode(data)
            fits = query.state in ("", job.state) and query.topic in ("", job.topic)
            return job if job.state and fits and query.worker in ("", job.worker) else None

        return await self._page("dispatch:index", b"job:", query.limit, query.cursor, wanted)

    async def list_letters(self, limit: int, cursor: int | None) -> Listing[DeadLetter]:
        decode = msgspec.json.Decoder(DeadLetter).decode
        return await self._page("dlq:index", b"dlq:entry:", limit, cursor, decode)

    async def has_letter(self, job_id: str) -> bool:
        return bool(await self._redis.exists(f"dlq:entry:{job_id}"))

    async def _page(
        self,
        index: str,
        prefix: bytes,
        limit: int,
        cursor: int | None,
        wanted: Callable[[bytes], T | None],
    ) -> Listing[T]:
        items: list[T] = []
        for _ in range(SCAN_ITEMS // READ_ITEMS):
            start = "+inf" if cursor is None else f"({cursor}"
            page = await self._redis.zrevrangebyscore(index, start, "-inf", 0, READ_ITEMS, True)
            if not page:
                return Listing(items)
            found = await self._redis.mget([prefix + name for name, _ in page])
            for (_, score), data in zip(page, found, strict=True):
                if data and (item := wanted(data)):
                    if len(items) == limit:
                        return Listing(items, cursor)
                    items.append(item)
                cursor = int(score)
        return Listing(items, cursor)

    async def count_waiting(self) -> dict[str, int]:
        data = await self._redis.get("dispatch:lanes")
        lanes = list(msgspec.msgpack.decode(data)) if data else []
        pipeline = self._redis.pipeline(transaction=False)
        for lane in lanes:
            pipeline.zcard(f"dispatch:lane:{lane}")
        waiting: Counter[str] = Counter()
        for lane, size in zip(lanes, await pipeline.execute(), strict=True):
            waiting[lane.partition("\n")[0]] += size
        return dict(+waiting)
