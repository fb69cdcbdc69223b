"""Which workers the event stream sends next. No I/O."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Final

from msgspec.structs import replace

from capward.mesh.protocol.workers import WorkerSnapshot

TELEMETRY_PER_TICK: Final = 250  # workers of which only the load or heartbeat time is new
_LOADS: Final = ("active_jobs", "cpu_load", "memory_load", "gpu_utilization")
_TELEMETRY: Final = dict.fromkeys((*_LOADS, "last_heartbeat_ms", "idle_before_ms"), 0)


class WorkerChanges:
    """A changed worker is sent at the next tick. If only its telemetry is new it queues instead,
    so that what a subscriber is sent each second does not grow with the fleet."""

    def __init__(self) -> None:
        self._sent: dict[str, WorkerSnapshot] = {}  # without telemetry
        self._changed: set[str] = set()
        self._telemetry_queue: dict[str, None] = {}  # the longest wait first

    def mark_changed(self, ids: Iterable[str]) -> None:
        self._changed.update(ids)

    def force_resend(self, ids: Iterable[str]) -> None:
        """Send these workers even though their snapshots are the same."""
        for name in ids:
            self._sent[name] = WorkerSnapshot("")
            self._changed.add(name)

    def take(self, fleet: Mapping[str, WorkerSnapshot]) -> tuple[list[WorkerSnapshot], list[str]]:
        """The workers to send, and the ids of those that have gone."""
        changed, removed = [], []
        for name in self._changed:
            if (worker := fleet.get(name)) is None:
                self._telemetry_queue.pop(name, None)
                removed.append(name)
                self._sent.pop(name, None)
            elif (without_telemetry := replace(worker, **_TELEMETRY)) != self._sent.get(name):
                self._telemetry_queue.pop(name, None)
                self._sent[name] = without_telemetry
                changed.append(worker)
            else:
                self._telemetry_queue.setdefault(name)
        self._changed = set()
        for name in list(islice(self._telemetry_queue, TELEMETRY_PER_TICK)):
            del self._telemetry_queue[name]
            changed.append(fleet[name])
        return changed, removed
