"""Reading jobs, dead letters and counts, for one tenant or for ALL_TENANTS."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

import msgspec
from redis.asyncio import Redis

from capward.errors import Code, RefusedError
from capward.mesh.api.commands import Listing
from capward.mesh.api.dispatcher import DeadLetter, FindParent, ListDeadLetters, ListJobs, Usage
from capward.mesh.protocol.names import ALL_TENANTS, DEFAULT_TENANT, quoted
from capward_dispatcher import jobs, script
from capward_dispatcher.jobs import Job
from capward_dispatcher.script import Keys
from capward_dispatcher.store import JobStore

T = TypeVar("T")

SCAN_ITEMS: Final = 10_000  # looked at for one page of a filtered listing
READ_ITEMS: Final = 200
OPEN_STATES: Final = ("DISPATCHED", "RUNNING")


class _Tenant(msgspec.Struct):
    waiting: int = 0
    bytes: int = 0


def _of(index: str, tenant: str) -> str:
    return f"{index}:{tenant}" if tenant else index


class Queries:
    def __init__(self, redis: Redis, store: JobStore) -> None:
        self._redis: Any = redis
        self._store = store

    async def find_all(self, ids: Sequence[str], tenant: str) -> list[list[Job]]:
        """The jobs with each id. With ALL_TENANTS there may be several."""
        found = [
            [job] if job and job.id == job_id and tenant in (ALL_TENANTS, job.tenant) else []
            for job_id, job in zip(ids, await self._store.jobs(ids), strict=True)
        ]
        unsure = [n for n, own in enumerate(found) if not (own and tenant)]
        if not unsure or not await self._redis.exists(*(Keys.twins + ids[n] for n in unsure)):
            return found
        pipeline = self._redis.pipeline(transaction=False)
        for key in (Keys.twins + ids[n] for n in unsure):
            if tenant:
                pipeline.hmget(key, tenant)
            else:
                pipeline.hvals(key)
        for n, listed in zip(unsure, await pipeline.execute(), strict=True):
            refs = [ref.decode() for ref in listed[:READ_ITEMS] if ref]
            found[n] += filter(None, await self._store.jobs(refs))
        return found

    async def find(self, job_id: str, tenant: str) -> Job:
        """Raise RefusedError unless there is exactly one."""
        match (await self.find_all([job_id], tenant))[0]:
            case [job]:
                return job
            case []:
                raise jobs.not_found(job_id)
        raise jobs.ambiguous(job_id)

    async def tenant_of_parent(self, query: FindParent) -> str:
        def tenants_of(found: list[Job | None]) -> set[str]:
            return {
                job.tenant
                for job in found
                if job and job.state in OPEN_STATES and job.worker == query.worker
            }

        tenants = tenants_of(await self._store.jobs([query.id])) if query.id else set()
        if not tenants:
            held = (entry.decode() for entry in await self._redis.hvals(Keys.held + query.worker))
            refs = [entry[1:] for entry in held if entry.startswith("=")]
            meant = [ref for ref in refs if query.id in ("", ref.partition("\t")[0])]
            tenants = tenants_of(await self._store.jobs(meant))
        if len(tenants) > 1:
            raise RefusedError(Code.MISSING_ID, "a child job names its parent in parent_job_id")
        if not tenants:
            parent = f"job {quoted(query.id)}" if query.id else "any job"
            message = f"{query.worker} has no open attempt at {parent}, and so can have no child"
            raise RefusedError(Code.STALE_ATTEMPT, message)
        return tenants.pop()

    async def samples(self, topic: str) -> list[Job]:
        refs = await self._redis.lrange(Keys.samples + topic, 0, script.SAMPLES - 1)
        found = await self._store.jobs([each.decode() for each in refs])
        return [job for job in found if job and job.topic == topic]

    async def list_jobs(self, query: ListJobs) -> Listing[Job]:
        def wanted(data: bytes) -> Job | None:
            job = self._store.decode(data)
            if not job or not job.state or query.tenant not in (ALL_TENANTS, job.tenant):
                return None
            fits = query.state in ("", job.shown_state) and query.topic in ("", job.topic)
            return job if fits and query.worker in ("", job.worker) else None

        index = _of(Keys.index, query.tenant)
        return await self._page(index, Keys.job, query.limit, query.cursor, wanted)

    async def list_letters(self, query: ListDeadLetters) -> Listing[DeadLetter]:
        def wanted(data: bytes) -> DeadLetter | None:
            letter = msgspec.json.decode(data, type=DeadLetter)
            return letter if query.tenant in (ALL_TENANTS, letter.tenant) else None

        index = _of(Keys.letters, query.tenant)
        return await self._page(index, Keys.letter, query.limit, query.cursor, wanted)

    async def dead_letter(self, job_id: str, tenant: str) -> Job:
        """Its job. Raise RefusedError unless there is exactly one."""
        (found,) = await self.find_all([job_id], tenant)
        if len(found) > 1:
            raise jobs.ambiguous(job_id)
        if not found or not await self._redis.exists(Keys.letter + found[0].ref):
            raise jobs.no_letter(job_id)
        return found[0]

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

    async def count_waiting(self, tenant: str) -> dict[str, int]:
        """By topic."""
        found = await self._redis.hgetall(Keys.waiting)
        counts = {topic.decode(): int(count) for topic, count in found.items()}
        if tenant == ALL_TENANTS:
            return counts
        suffix = "" if tenant == DEFAULT_TENANT else f"\t{tenant}"
        pipeline = self._redis.pipeline(transaction=False)
        for topic in counts:
            pipeline.zrange(Keys.tenant_queues + topic + suffix, 0, -1)
        queues = [
            (topic, name)
            for topic, others in zip(counts, await pipeline.execute(), strict=True)
            for name in (topic + suffix, *map(bytes.decode, others))
        ]
        for _, name in queues:
            pipeline.zcard(Keys.queue + name)
        own = Counter[str]()
        for (topic, _), size in zip(queues, await pipeline.execute(), strict=True):
            own[topic] += size
        return dict(+own)

    async def usage(self, tenant: str) -> dict[str, Usage]:
        names = [tenant.encode()]
        if tenant == ALL_TENANTS:
            with_uploads = await self._redis.hkeys(Keys.upload_bytes)
            names = list({*await self._redis.hkeys(Keys.tenants), *with_uploads} - {b""})
        if not names:
            return {}
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.hmget(Keys.tenants, names).hmget(Keys.upload_bytes, names)
        for name in names:
            pipeline.zcard(_of(Keys.index, name.decode()))
        records, uploads, *counts = await pipeline.execute()
        found = {}
        for name, record, uploaded, count in zip(names, records, uploads, counts, strict=True):
            if record or uploaded:
                used = msgspec.msgpack.decode(record, type=_Tenant) if record else _Tenant()
                found[name.decode()] = Usage(used.waiting, count, used.bytes + int(uploaded or 0))
        return found
