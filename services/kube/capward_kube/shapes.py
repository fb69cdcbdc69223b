"""As much of Kubernetes' objects as we read. Go writes null for an empty map or list."""

import msgspec

from capward.mesh.edge.placement import Candidate


class Metadata(msgspec.Struct, frozen=True, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    next_page: str = msgspec.field(default="", name="continue")


class Object(msgspec.Struct, frozen=True):
    metadata: Metadata = Metadata()


class _System(msgspec.Struct, frozen=True):
    boot_id: str = msgspec.field(default="", name="bootID")


class _NodeStatus(msgspec.Struct, frozen=True, rename="camel"):
    node_info: _System = _System()


class Node(Object, frozen=True):
    status: _NodeStatus = _NodeStatus()

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.metadata.name, self.metadata.uid, self.status.node_info.boot_id)
