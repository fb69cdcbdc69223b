"""What a service measures about itself, as plain numbers that cost little to keep."""

from bisect import bisect_left
from typing import Final

import msgspec

_JOB_MS: Final = (
    *(2, 5, 10, 25, 50, 100, 250, 500),
    *(1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000, 900_000, 3_600_000),
)


class Histogram(msgspec.Struct, frozen=True):
    """`counts[n]` values were above the bound before `bounds[n]`, and at most that one.

    `counts` has one more entry, for the values above the last bound.
    """

    bounds: list[float]
    counts: list[int]
    sum: float


class Outcomes:
    """The jobs that this process has ended: how many in each state, and how long they took."""

    def __init__(self) -> None:
        self.states: dict[str, int] = {}
        self._counts = [0] * (len(_JOB_MS) + 1)
        self._sum_ms = 0

    def note(self, state: str, ms: int) -> None:
        self.states[state] = self.states.get(state, 0) + 1
        if ms > 0:  # two replicas' clocks may disagree
            self._sum_ms += ms
        self._counts[bisect_left(_JOB_MS, ms)] += 1

    def seconds(self) -> Histogram:
        return Histogram([ms / 1000 for ms in _JOB_MS], [*self._counts], self._sum_ms / 1000)


class Fill(msgspec.Struct, frozen=True):
    """What waits in an intake stream. Every replica that reads it reports the same one."""

    messages: int
    bytes: int
    max_bytes: int
