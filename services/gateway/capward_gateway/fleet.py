"""Workers as the API shows them, and which of their changes a viewer is told. No I/O."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Final

import msgspec

from capward.mesh.base.times import rfc3339
from capward.mesh.policy.authority import Authority
from capward.mesh.policy.records import WorkerCredential
from capward.mesh.protocol.workers import DRAINING, STATE_LABEL, WorkerSnapshot

TELEMETRY_PER_TURN: Final = 250  # workers of which only the load or heartbeat time is new
_TELEMETRY: Final = dict.fromkeys(
    (
        *("active_jobs", "cpu_load", "memory_load", "gpu_utilization"),
        *("last_heartbeat_ms", "idle_before_ms"),
    ),
    0,
)


class Allowed(msgspec.Struct, frozen=True):
    credential: str
    pools: tuple[str, ...]
    topics: tuple[str, ...]
    revoked: bool


class Worker(msgspec.Struct, frozen=True, omit_defaults=True):
    """Telemetry. `topics` are those it can really get; `online` is the same as `liveness`.

    `duplicated` means that two processes seem to use the id, and so both run each job.
    `allowed` is what the credential that covers its id grants, if there is one.
    """

    worker_id: str
    pool: str
    region: str
    type: str
    standing: str
    reason: str
    topics: tuple[str, ...]
    online: bool
    liveness: bool
    ready: bool
    ready_topics: tuple[str, ...]
    active_jobs: int
    max_parallel_jobs: int
    cpu_load: float
    memory_load: float
    gpu_utilization: float
    capabilities: list[str]
    capability_map: dict[str, bool]
    labels: dict[str, str]
    draining: bool
    duplicated: bool
    last_heartbeat: str | None = None
    heartbeat_age_seconds: int | None = None
    last_handshake: str | None = None
    allowed: Allowed | None = None


def _allowed(granted: WorkerCredential) -> Allowed:
    revoked = bool(granted.revoked_at)
    return Allowed(granted.worker_id, granted.allowed_pools, granted.allowed_topics, revoked)


def view_of(authority: Authority, worker: WorkerSnapshot, now: int) -> Worker:
    beat, hello = worker.last_heartbeat_ms, worker.last_handshake_ms
    granted = authority.credential_for(worker.worker_id)
    derived = {
        "allowed": granted and _allowed(granted),
        "online": worker.liveness,
        "draining": worker.worker_id in authority.drained
        or worker.labels.get(STATE_LABEL) == DRAINING,
        "capabilities": sorted(name for name, offered in worker.capabilities.items() if offered),
        "capability_map": worker.capabilities,
        "last_heartbeat": rfc3339(beat) if beat else None,
        "heartbeat_age_seconds": max(0, now - beat) // 1000 if beat else None,
        "last_handshake": rfc3339(hello) if hello else None,
    }
    return msgspec.convert(msgspec.structs.asdict(worker) | derived, Worker)


class News:
    """Any real change is told in the next turn. Mere telemetry takes turns, so that what a viewer
    is sent each second does not grow with the fleet."""

    def __init__(self) -> None:
        self._told: dict[str, WorkerSnapshot] = {}  # without telemetry
        self._heard: set[str] = set()
        self._behind: dict[str, None] = {}  # the longest wait first

    def hear(self, ids: Iterable[str]) -> None:
        self._heard.update(ids)

    def retell(self, ids: Iterable[str]) -> None:
        """Tell of these workers even though their snapshots are the same."""
        for name in ids:
            self._told[name] = WorkerSnapshot("")
            self._heard.add(name)

    def take(self, fleet: Mapping[str, WorkerSnapshot]) -> tuple[list[WorkerSnapshot], list[str]]:
        """The workers to send, and the ids of those that have gone."""
        changed, removed = [], []
        for name in self._heard:
            if (worker := fleet.get(name)) is None:
                self._behind.pop(name, None)
                removed.append(name)
                self._told.pop(name, None)
            elif (gist := msgspec.structs.replace(worker, **_TELEMETRY)) != self._told.get(name):
                self._behind.pop(name, None)
                self._told[name] = gist
                changed.append(worker)
            else:
                self._behind.setdefault(name)
        self._heard = set()
        for name in list(islice(self._behind, TELEMETRY_PER_TURN)):
            del self._behind[name]
            changed.append(fleet[name])
        return changed, removed
