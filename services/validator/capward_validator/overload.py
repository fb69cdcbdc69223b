"""Whose jobs are refused when too many wait to be judged: those of the tenant that causes it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Final

import msgspec

from capward.errors import Code, Refusal, RefusedError, UnavailableError
from capward.mesh.base.units import MIB
from capward.mesh.transport.streams import ACCOUNT_PACKETS
from capward_validator.requests import Candidate

SPARED_SHARE: Final = 1 / 16  # of a batch in a flood: jobs of other topics that still pass
SHED_PACKETS: Final = ACCOUNT_PACKETS // 2  # of one account in the stream
TENANT_REQUESTS: Final = 1024  # open at once, so that the gateway has places left for others
TENANT_BYTES: Final = 64 * MIB  # in those
OVERLOADED: Final = Refusal(
    Code.OVERLOADED, "too many jobs are waiting to be judged. Slow down, or add validators."
)
FLOODING: Final = Refusal(
    Code.QUOTA_EXCEEDED,
    f"more than {SHED_PACKETS} of this tenant's jobs are waiting to be judged, which is the most "
    "that the quota waiting_jobs allows before admission. Slow down, or submit by request.",
)


def spared(candidates: list[Candidate]) -> set[tuple[str, str]]:
    """The tenants' topics with so few jobs in the batch that they are not what fills the stream."""
    room, found = SPARED_SHARE * len(candidates), set()
    counts = Counter((each.tenant, each.topic) for each in candidates)
    for key, count in reversed(counts.most_common()):
        if (room := room - count) >= 0:
            found.add(key)
    return found


def shed(waiting: Mapping[str, int], limit: int) -> dict[str, Refusal]:
    """By subject, given each account's packets in the stream and the limit on their sum."""
    is_over = sum(waiting.values()) > limit
    return {
        subject: FLOODING if count > SHED_PACKETS else OVERLOADED
        for subject, count in waiting.items()
        if count > SHED_PACKETS or (is_over and count > limit / len(waiting))
    }


class _Held(msgspec.Struct):
    requests: int = 0
    bytes: int = 0
    topics: Counter[str] = msgspec.field(default_factory=Counter)  # jobs


class Room:
    """What one validator holds for submitters that wait for an answer."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._jobs = 0
        self._held: dict[str, _Held] = {}  # by tenant

    def check(self, tenant: str, topics: set[str]) -> None:
        """Past the limit there is more for tenants below their share, and for idle topics."""
        if (held := self._held.get(tenant)) is None:
            return
        if held.requests >= TENANT_REQUESTS or held.bytes >= TENANT_BYTES:
            raise UnavailableError("the validator is busy with this tenant's other requests")
        is_over = self._jobs >= self._limit and held.topics.total() >= self._limit / len(self._held)
        is_spared = self._jobs < 2 * self._limit and held.topics.keys().isdisjoint(topics)
        if is_over and not is_spared:
            raise RefusedError(OVERLOADED.code, OVERLOADED.message)

    @contextmanager
    def taken(self, candidates: list[Candidate]) -> Iterator[None]:
        """Hold a request's jobs, or raise if one of its tenants has no room."""
        parts: dict[str, _Held] = {}
        for each in candidates:
            part = parts.get(each.tenant) or parts.setdefault(each.tenant, _Held(requests=1))
            part.bytes += each.size
            part.topics[each.topic] += 1
        for tenant, part in parts.items():
            self.check(tenant, set(part.topics))
        self._count(parts, 1)
        try:
            yield
        finally:
            self._count(parts, -1)

    def _count(self, parts: dict[str, _Held], sign: int) -> None:
        for tenant, part in parts.items():
            held = self._held.setdefault(tenant, _Held())
            held.requests += sign
            held.bytes += sign * part.bytes
            for topic, count in part.topics.items():
                self._jobs += sign * count
                held.topics[topic] += sign * count
                if not held.topics[topic]:
                    del held.topics[topic]
            if not held.requests:
                del self._held[tenant]
