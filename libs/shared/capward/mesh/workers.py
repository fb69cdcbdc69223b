"""WorkerSnapshot: what is known of a worker right now. It never grants anything."""

from enum import StrEnum
from typing import Final

import msgspec

from capward.wire import mesh_pb2

# Heartbeat labels that the mesh reads.
INSTANCE_LABEL: Final = "capward.instance"  # names the process, which also promises a handshake
BUNDLES_LABEL: Final = "capward.bundles"  # it takes many jobs in one packet
STATE_LABEL: Final = "capward.state"
DRAINING: Final = "draining"
STOPPED: Final = "stopped"


class Standing(StrEnum):
    ATTESTED = "attested"  # the right token, and claims that it may make
    UNATTESTED = "unattested"  # not attested, and accepted because attestation is off
    FLAGGED = "flagged"  # not attested and accepted; full enforcement would refuse it
    BARRED = "barred"  # visible, and gets no jobs
    REFUSED = "refused"  # its packets count for nothing


class WorkerSnapshot(msgspec.Struct, frozen=True):
    """Field for field the message of the same name; `mesh.proto` describes them."""

    worker_id: str
    pool: str = ""
    region: str = ""
    liveness: bool = False
    ready: bool = False
    ready_topics: tuple[str, ...] = ()
    active_jobs: int = 0
    max_parallel_jobs: int = 1
    cpu_load: float = 0.0
    memory_load: float = 0.0
    capabilities: dict[str, bool] = {}
    last_heartbeat_ms: int = 0
    last_handshake_ms: int = 0
    standing: str = ""
    reason: str = ""
    topics: tuple[str, ...] = ()
    type: str = ""
    gpu_utilization: float = 0.0
    labels: dict[str, str] = {}
    idle_before_ms: int = 0
    credential: str = ""
    token_offered: bool = False
    pinned: bool = False
    duplicated: bool = False


def to_wire(worker: WorkerSnapshot) -> mesh_pb2.WorkerSnapshot:
    return mesh_pb2.WorkerSnapshot(**msgspec.structs.asdict(worker))


def from_wire(message: mesh_pb2.WorkerSnapshot) -> WorkerSnapshot:
    fields = {name: getattr(message, name) for name in WorkerSnapshot.__struct_fields__}
    for name in ("ready_topics", "topics"):
        fields[name] = tuple(fields[name])
    for name in ("capabilities", "labels"):
        fields[name] = dict(fields[name])
    return WorkerSnapshot(**fields)
