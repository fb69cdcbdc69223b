"""What a replica tells of itself, on the bus and on its health port."""

import os
import secrets
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec

from capward import __version__
from capward.mesh.readings import Histogram, Outcomes
from capward.mesh.times import now_ms, rfc3339


class ReplicaStatus(msgspec.Struct, frozen=True):
    """The `data` of a `$SRV.STATS` reply. Counts start at zero with the process."""

    service: str
    id: str
    version: str
    started: str
    waiting_for: list[str]  # empty when it is ready
    counts: dict[str, int]
    refusals: dict[str, int]
    backlog: int = 0  # packets and requests that wait in this replica
    outcomes: dict[str, int] = {}  # dispatcher: admitted jobs that it has ended, by state
    job_seconds: Histogram | None = None  # dispatcher: from admission to outcome
    cpu_seconds: float = 0
    memory_bytes: int | None = None  # resident; known only on Linux


class Vitals:
    def __init__(self, name: str) -> None:
        self.name = name
        self.id = secrets.token_hex(8)
        self.started = rfc3339(now_ms())
        self.counts: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        self.outcomes = Outcomes()
        self.stopping = False
        self._checks: dict[str, Callable[[], bool]] = {}

    def ready_when(self, name: str, check: Callable[[], bool]) -> None:
        self._checks[name] = check

    def waiting_for(self) -> list[str]:
        """Empty when the service is ready."""
        if self.stopping:
            return ["shutdown"]
        return [name for name, check in self._checks.items() if not check()]

    @property
    def backlog(self) -> int:
        """Packets and requests that have reached this replica and wait their turn."""
        return 0

    def refuse(self, code: str, count: int = 1) -> None:
        """Count input that was turned away."""
        self.refusals[code] += count

    def status(self) -> ReplicaStatus:
        return ReplicaStatus(
            self.name,
            self.id,
            __version__,
            self.started,
            self.waiting_for(),
            dict(self.counts),
            dict(self.refusals),
            self.backlog,
            dict(self.outcomes.states),
            self.outcomes.seconds() if self.name == "dispatcher" else None,
            round(time.process_time(), 3),
            _resident_bytes(),
        )


def _resident_bytes() -> int | None:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None
