"""The four events, their canonical form, and the identity of an operation."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any, Final

import msgspec

from capward.errors import CapwardError
from capward_reaper.core import records
from capward_reaper.core.policy import Policy
from capward_reaper.core.records import Credentials, Durability, Outcome, PodRef

EVENT_BYTES: Final = 16 * 1024  # the most that a collector takes

Event = Mapping[str, Any]


class PublicationError(CapwardError):
    """An event was not published as its publisher promises."""


class _Event(msgspec.Struct, frozen=True, kw_only=True, tag_field="event"):
    operation_id: Annotated[str, msgspec.Meta(pattern="^sha256:[0-9a-f]{64}$")]
    run_id: str
    sequence: Annotated[int, msgspec.Meta(ge=1)]
    time: datetime
    namespace: str


class OperationStarted(_Event, frozen=True, kw_only=True, tag="operation_started"):
    policy: Policy
    credentials: Credentials
    evidence_durability: Durability
    selected: int


class DeleteIntent(_Event, frozen=True, kw_only=True, tag="delete_intent"):
    pod: PodRef
    phase: str
    finished_at: datetime


class DeleteOutcome(_Event, frozen=True, kw_only=True, tag="delete_outcome"):
    pod: PodRef
    outcome: Outcome
    detail: str


class OperationCompleted(_Event, frozen=True, kw_only=True, tag="operation_completed"):
    status: records.Status
    evidence_status: records.EvidenceStatus
    outcomes: dict[str, int]
    not_attempted: int


AnyEvent = OperationStarted | DeleteIntent | DeleteOutcome | OperationCompleted


def canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def digest(value: Any) -> str:
    """The SHA-256 of canonical JSON: sorted keys, no whitespace, unescaped UTF-8."""
    return "sha256:" + hashlib.sha256(canonical(value)).hexdigest()


def check_size(event: Event) -> None:
    if (size := len(canonical(event))) > EVENT_BYTES:
        raise PublicationError(f"the event has {size} bytes, and the most is {EVENT_BYTES}")


def operation_id(policy: Policy, credentials: Credentials, pods: Iterable[PodRef]) -> str:
    """The same for the same work: no clock, and nothing random."""
    content = {"policy": policy, "credentials": credentials, "pods": list(pods)}
    return digest(msgspec.to_builtins(content))
