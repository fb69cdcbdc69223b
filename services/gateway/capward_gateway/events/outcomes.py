"""The outcomes of one tick, kept apart for each tenant that a subscriber follows. No I/O."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, Final

from capward.errors import RefusedError
from capward.mesh.base.times import rfc3339
from capward.mesh.protocol import packets
from capward.mesh.protocol.names import ALL_TENANTS

OUTCOMES_PER_TICK: Final = 100


class LatestOutcomes:
    def __init__(self) -> None:
        self._packets = defaultdict[str, deque[bytes]](lambda: deque(maxlen=OUTCOMES_PER_TICK))
        self._received = Counter[str]()

    def add(self, data: bytes, followed: Collection[str]) -> None:
        """`followed` may hold ALL_TENANTS. If that is all, the packet is not parsed yet."""
        scopes = {ALL_TENANTS}
        if len(followed) > (ALL_TENANTS in followed):
            with suppress(RefusedError):
                scopes.add(packets.parse(data).mesh.tenant)
        for scope in scopes:
            if scope in followed:
                self._packets[scope].append(data)
                self._received[scope] += 1

    def take(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each tenant, or ALL_TENANTS, that has had outcomes, with the data of its event."""
        while self._packets:
            scope, kept = self._packets.popitem()
            items = [item for data in kept if (item := _view(data))]
            yield scope, {"items": items, "skipped": self._received.pop(scope) - len(kept)}


def _view(data: bytes) -> dict[str, Any] | None:
    try:
        packet = packets.parse(data)
    except RefusedError:
        return None
    result, outcome = packet.job_result, packet.mesh.outcome
    return {
        "job_id": result.job_id,
        "tenant": packet.mesh.tenant,
        "topic": outcome.topic,
        "state": packets.STATE_OF.get(result.status, ""),
        "error_code": result.error_code,
        "worker_id": outcome.worker_id,
        "attempts": outcome.attempts,
        "time": rfc3339(packet.created_at.ToMilliseconds()),
    }
