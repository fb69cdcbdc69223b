"""A limit on open work that no one party can use up."""

from collections import Counter


class FairShare:
    """A party gets another place only while it holds fewer than are free.

    So one party holds at most half of the places, each of two a third, and so on.
    """

    def __init__(self, places: int) -> None:
        self._free = places
        self._held: Counter[str] = Counter()

    def take(self, party: str) -> bool:
        if self._held[party] >= self._free:
            return False
        self._held[party] += 1
        self._free -= 1
        return True

    def release(self, party: str) -> None:
        self._free += 1
        self._held[party] -= 1
        if not self._held[party]:
            del self._held[party]
