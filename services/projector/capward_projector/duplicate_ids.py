"""Noticing two processes on one worker id, from their heartbeats alone.

Workers that name their process are caught when an earlier name comes back. Others send
heartbeats at a steady period. After a second handshake, two of them show as twice the rate, or as
gaps that alternate between short and long.
"""

from itertools import pairwise
from statistics import fmean
from typing import Final

import msgspec

HEARTBEATS: Final = 7  # the latest, whose gaps are compared
NAMES: Final = 8


class DuplicateIdDetector(msgspec.Struct):
    names: list[str] = []  # of processes, the latest last
    times: list[int] = []  # of heartbeats since the last handshake
    handshakes: int = 0
    period_ms: float = 0  # before the last handshake; 0 if unknown

    def on_handshake(self, *, was_live: bool) -> None:
        self.period_ms = fmean(_gaps(self.times)) if was_live and len(self.times) > 1 else 0
        self.handshakes += 1
        self.times = []

    def sees_duplicate(self, name: str, at_ms: int) -> bool:
        if name:
            returned = name in self.names[:-1]
            self.names = [*(each for each in self.names[1 - NAMES :] if each != name), name]
            return returned
        self.times.append(at_ms)
        del self.times[:-HEARTBEATS]
        if self.handshakes < 2 or len(self.times) < HEARTBEATS:
            return False
        gaps = _gaps(self.times)
        odd, even, period = gaps[::2], gaps[1::2], 2 * fmean(gaps)
        steady = max(max(odd) - min(odd), max(even) - min(even)) < 0.15 * period
        uneven = abs(fmean(odd) - fmean(even)) > 0.25 * period
        return steady and (uneven or abs(period - self.period_ms) < 0.15 * period)


def _gaps(times: list[int]) -> list[int]:
    return [later - earlier for earlier, later in pairwise(times)]
