"""The charts' last hour: how much the replicas' counters grew between surveys. No I/O."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Final

import msgspec

from capward.mesh.base.times import parse_rfc3339, rfc3339
from capward.mesh.runtime.status import ReplicaStatus

KEPT_SECONDS: Final = 3600


class Point(msgspec.Struct, frozen=True):
    """What happened in the `seconds` up to `time`. The percentiles are estimates, in seconds."""

    time: str
    seconds: float
    admitted: int
    outcomes: dict[str, int]
    refusals: dict[str, int]
    waiting: int | None  # at its end; null while no dispatcher answers
    p50: float | None
    p95: float | None
    p99: float | None


def percentile(bounds: Sequence[float], counts: Sequence[int], share: float) -> float | None:
    """As if each bucket's values were spread evenly in it. At most the last bound."""
    if not (rank := share * sum(counts)):
        return None
    for low, high, count in zip([0, *bounds], bounds, counts, strict=False):
        if rank <= count:
            return round(low + (high - low) * rank / count, 5)
        rank -= count
    return bounds[-1]


class ChartHistory:
    def __init__(self) -> None:
        self.points: deque[Point] = deque()
        self._last: dict[str, tuple[int, ReplicaStatus]] = {}  # when each replica last answered
        self._at_ms = 0

    def add(self, replicas: Iterable[ReplicaStatus], waiting: int, at_ms: int) -> list[Point]:
        """Record a survey and return its point. The first survey gives none."""
        admitted, dispatching = 0, False
        outcomes: Counter[str] = Counter()
        refusals: Counter[str] = Counter()
        buckets: Counter[int] = Counter()
        bounds: list[float] = []
        for now in replicas:
            dispatching |= now.service == "dispatcher"
            _, before = self._last.get(now.id, (0, None))
            self._last[now.id] = at_ms, now
            if before is None:
                if parse_rfc3339(now.started) < self._at_ms - 60_000:
                    continue  # it counted for a long time before we first saw it
                before = ReplicaStatus(now.service, now.id, now.version, now.started, [], {}, {})
            admitted += (Counter(now.counts) - Counter(before.counts))["admitted"]
            outcomes += Counter(now.outcomes) - Counter(before.outcomes)
            refusals += Counter(now.refusals) - Counter(before.refusals)
            if now.job_seconds:
                bounds = now.job_seconds.bounds
                buckets.update(dict(enumerate(now.job_seconds.counts)))
            if before.job_seconds:
                buckets.subtract(dict(enumerate(before.job_seconds.counts)))
        since, self._at_ms = self._at_ms, at_ms
        self._drop_before(at_ms - KEPT_SECONDS * 1000)
        if not 0 < since < at_ms:
            return []
        counts = [buckets[number] for number in range(len(bounds) + 1)]
        p50, p95, p99 = (percentile(bounds, counts, share) for share in (0.5, 0.95, 0.99))
        counted = (admitted, outcomes, refusals, waiting if dispatching else None)
        self.points.append(Point(rfc3339(at_ms), (at_ms - since) / 1000, *counted, p50, p95, p99))
        return [self.points[-1]]

    def _drop_before(self, before_ms: int) -> None:
        self._last = {name: last for name, last in self._last.items() if last[0] >= before_ms}
        while self.points and self.points[0].time < rfc3339(before_ms):
            self.points.popleft()
