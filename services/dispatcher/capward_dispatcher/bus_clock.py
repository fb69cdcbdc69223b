"""A lower bound on the broker's clock, which stamps each result as it reaches its stream.

A stock worker's result names no attempt, so it counts only if it is later than its dispatch. Both
times are the broker's, and no other machine's clock has to agree with it.
"""

import time


class BusClock:
    def __init__(self) -> None:
        self._known_ms = 0
        self._known_at = time.monotonic()

    def now(self) -> int:
        return self._known_ms + int(1000 * (time.monotonic() - self._known_at))

    def set(self, at_ms: int) -> None:
        """The broker has said that it is this time."""
        self._known_ms, self._known_at = at_ms, time.monotonic()

    def passed(self, at_ms: int) -> None:
        """A result had this stamp."""
        if at_ms >= self.now():
            self.set(at_ms + 1)
