"""Workers as the API shows them. No I/O."""

import msgspec

from capward.mesh.base.times import rfc3339
from capward.mesh.policy.authority import Authority
from capward.mesh.policy.records import WorkerCredential
from capward.mesh.protocol.workers import DRAINING, STATE_LABEL, WorkerSnapshot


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
    heartbeat_ms, handshake_ms = worker.last_heartbeat_ms, worker.last_handshake_ms
    granted = authority.credential_for(worker.worker_id)
    derived = {
        "allowed": granted and _allowed(granted),
        "online": worker.liveness,
        "draining": worker.worker_id in authority.drained
        or worker.labels.get(STATE_LABEL) == DRAINING,
        "capabilities": sorted(name for name, offered in worker.capabilities.items() if offered),
        "capability_map": worker.capabilities,
        "last_heartbeat": rfc3339(heartbeat_ms) if heartbeat_ms else None,
        "heartbeat_age_seconds": max(0, now - heartbeat_ms) // 1000 if heartbeat_ms else None,
        "last_handshake": rfc3339(handshake_ms) if handshake_ms else None,
    }
    return msgspec.convert(msgspec.structs.asdict(worker) | derived, Worker)
