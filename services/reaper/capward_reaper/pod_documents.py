"""Kubernetes' JSON for Pods. Only these fields are decoded: a Pod's spec may hold secrets."""

from datetime import datetime

import msgspec

from capward_reaper.core.records import Pod


class _Terminated(msgspec.Struct, rename="camel"):
    exit_code: int = 0
    finished_at: str | None = None


class _AnyObject(msgspec.Struct):
    pass


class _State(msgspec.Struct):
    running: _AnyObject | None = None
    terminated: _Terminated | None = None


class _Container(msgspec.Struct):
    state: _State = msgspec.field(default_factory=_State)


class _Status(msgspec.Struct, rename="camel"):
    phase: str = ""
    init_container_statuses: tuple[_Container, ...] = ()
    container_statuses: tuple[_Container, ...] = ()
    ephemeral_container_statuses: tuple[_Container, ...] = ()


class _Spec(msgspec.Struct):
    containers: tuple[_AnyObject, ...] = ()


class _Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] | None = None
    deletion_timestamp: str | None = None
    finalizers: tuple[str, ...] = ()
    next_page: str = msgspec.field(default="", name="continue")


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


class _PodList(msgspec.Struct):
    metadata: _Metadata
    items: list[_Pod] | None


class Reply(msgspec.Struct):
    """A Status, or the Pod that a delete returns."""

    kind: str = ""
    message: str = ""
    details: _Metadata = msgspec.field(default_factory=_Metadata)
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def reply(content: bytes) -> Reply:
    """Decode a reply. One that is not from Kubernetes gives an empty Reply."""
    try:
        return msgspec.json.decode(content, type=Reply)
    except (msgspec.DecodeError, UnicodeError):
        return Reply()


def page(content: bytes) -> tuple[list[Pod], str]:
    """The Pods, and the token for the next page if there is one."""
    listing = msgspec.json.decode(content, type=_PodList)
    return [_pod(item) for item in listing.items or ()], listing.metadata.next_page


def _pod(item: _Pod) -> Pod:
    metadata, status = item.metadata, item.status
    containers = (
        status.init_container_statuses
        + status.container_statuses
        + status.ephemeral_container_statuses
    )
    return Pod(
        namespace=metadata.namespace,
        name=metadata.name,
        uid=metadata.uid,
        resource_version=metadata.resource_version,
        labels=metadata.labels or {},
        phase=status.phase,
        finished_at=_last_finish(containers) if _ended_by_containers(item) else None,
        terminating=metadata.deletion_timestamp is not None,
        container_running=any(each.state.running is not None for each in containers),
    )


def _terminations(containers: tuple[_Container, ...]) -> list[_Terminated]:
    return [each.state.terminated for each in containers if each.state.terminated is not None]


def _ended_by_containers(item: _Pod) -> bool:
    """False for a Pod that failed while a container waited, perhaps days after another ended."""
    if any(end.exit_code for end in _terminations(item.status.init_container_statuses)):
        return True
    return len(_terminations(item.status.container_statuses)) >= max(len(item.spec.containers), 1)


def _last_finish(containers: tuple[_Container, ...]) -> datetime | None:
    try:
        times = [datetime.fromisoformat(end.finished_at or "") for end in _terminations(containers)]
    except ValueError:
        return None
    return max(times) if all(time.tzinfo and time.timestamp() > 0 for time in times) else None
