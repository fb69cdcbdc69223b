"""`sys:workers:snapshot`: Cordum's document, with the specification's fields for each worker."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Final

import msgspec

from capward.mesh.base.times import rfc3339
from capward.mesh.policy.authority import Authority
from capward.mesh.protocol.workers import WorkerSnapshot

FORMAT_VERSION: Final = 1
_COPIED: Final = (
    *("worker_id", "pool", "region", "liveness", "ready", "ready_topics", "active_jobs"),
    *("max_parallel_jobs", "cpu_load", "memory_load", "capabilities", "gpu_utilization"),
    *("type", "labels", "standing", "reason", "topics", "duplicated"),
)


def _entry(worker: WorkerSnapshot) -> dict[str, Any]:
    return {name: getattr(worker, name) for name in _COPIED} | {
        "last_heartbeat": rfc3339(worker.last_heartbeat_ms),
        "last_handshake": rfc3339(worker.last_handshake_ms) if worker.last_handshake_ms else None,
    }


def render(
    workers: Sequence[WorkerSnapshot], authority: Authority, writer: str, now_ms: int
) -> bytes:
    pools: dict[str, Counter[str]] = {}
    by_topics: dict[tuple[str, ...], Counter[str]] = {}
    for worker in workers:
        if worker.liveness:
            own = {"workers": 1, "capacity": worker.max_parallel_jobs}
            pools.setdefault(worker.pool, Counter()).update(own, active_jobs=worker.active_jobs)
            by_topics.setdefault(worker.topics, Counter()).update(own)
    serving = {name: Counter(workers=0, capacity=0) for name in authority.topics}
    for names, totals in by_topics.items():
        for name in serving.keys() & names:
            serving[name].update(totals)
    topics = {
        name: {"pool": authority.topics[name].pool, **totals, "available": totals["workers"] > 0}
        for name, totals in serving.items()
    }
    return msgspec.json.encode(
        {
            "version": FORMAT_VERSION,
            "captured_at": rfc3339(now_ms),
            "writer_id": writer,
            "pools": pools,
            "topics": topics,
            "workers": [_entry(worker) for worker in workers],
        }
    )
