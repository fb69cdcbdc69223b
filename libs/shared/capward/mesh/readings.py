"""What services measure, as plain numbers that cost little to keep."""

from bisect import bisect_left
from typing import Final

import msgspec

from capward.mesh.commands import ToProjector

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
    """What waits in one intake stream for the service that reads it.

    `share` is of the nearest limit: the stream's bytes or, for submissions, CAPWARD_MAX_INTAKE.
    """

    reader: str
    messages: int
    bytes: int
    max_bytes: int
    share: float


class Census(msgspec.Struct, frozen=True):
    """The workers that are online now."""

    standings: dict[str, int]
    unattested: int  # without a valid token, whether or not they are let in
    without_ready_topics: int
    by_topic: dict[str, int]  # those that can get its jobs


class ReadIntakes(ToProjector[dict[str, Fill]], frozen=True):
    """As of a second ago. A stream that has not been made yet is left out."""


class CountWorkers(ToProjector[Census], frozen=True):
    pass
