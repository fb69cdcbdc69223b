"""What the reaper reads and reports. The published schemas are made from these types."""

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from typing import Literal

import msgspec

from capward_reaper.core.policy import Policy


class PodRef(msgspec.Struct, frozen=True):
    """One Pod, in the state in which it was listed."""

    name: str
    uid: str
    resource_version: str


class Pod(msgspec.Struct, frozen=True, kw_only=True):
    """What an inventory knows of a Pod."""

    namespace: str
    name: str
    uid: str
    resource_version: str
    labels: Mapping[str, str]
    phase: str
    finished_at: datetime | None = None  # with a time zone; None unless it is certain
    terminating: bool = False
    container_running: bool = False

    @property
    def ref(self) -> PodRef:
        return PodRef(self.name, self.uid, self.resource_version)


class Credentials(msgspec.Struct, frozen=True):
    """Where a run's authority came from. It holds no secret."""

    mode: Literal["in_cluster", "kubeconfig"]
    context: str | None
    explicit: bool  # false if any part was taken from the environment


class Durability(StrEnum):
    PROCESS_ORDERED = "process_ordered"
    DURABLE_ACKNOWLEDGED = "durable_acknowledged"


class Action(StrEnum):
    DELETE = "delete"
    KEEP = "keep"
    DOUBTFUL = "doubtful"


class Reason(StrEnum):
    EXPIRED = "expired"
    OVER_LIMIT = "over_limit"
    TOO_YOUNG = "too_young"
    NOT_FINISHED = "not_finished"
    TERMINATING = "terminating"
    OUT_OF_SCOPE = "out_of_scope"
    IDENTITY_MISSING = "identity_missing"
    LISTED_TWICE = "listed_twice"
    PHASE_UNKNOWN = "phase_unknown"
    CONTAINER_RUNNING = "container_running"
    FINISH_TIME_UNKNOWN = "finish_time_unknown"
    FINISHED_IN_FUTURE = "finished_in_future"


class Verdict(msgspec.Struct, frozen=True):
    pod: PodRef
    phase: str
    finished_at: datetime | None
    action: Action
    reason: Reason


class Outcome(StrEnum):
    DELETED = "deleted"
    ALREADY_GONE = "already_gone"
    CHANGED = "changed"
    FAILED = "failed"
    UNKNOWN = "unknown"


class Answer(msgspec.Struct, frozen=True):
    """What came of one delete request."""

    outcome: Outcome
    detail: str = ""
    unreachable: bool = False  # it failed because nothing could be sent, so the next would too


class Deletion(msgspec.Struct, frozen=True):
    pod: PodRef
    outcome: Outcome
    detail: str
    outcome_published: bool


class Intent(msgspec.Struct, frozen=True):
    """A stored delete_intent that has no delete_outcome."""

    operation_id: str
    run_id: str
    namespace: str
    pod: PodRef


class Presence(StrEnum):
    PRESENT = "present"
    TERMINATING = "terminating"
    REPLACED = "replaced"
    ABSENT = "absent"


class EarlierIntent(Intent, frozen=True):
    """Where its Pod is now. That a Pod is absent does not say who deleted it."""

    presence: Presence


class Failure(msgspec.Struct, frozen=True):
    code: Literal["evidence_failed", "delete_failed", "delete_unknown"]
    message: str


Status = Literal["succeeded", "failed"]
EvidenceStatus = Literal["complete", "incomplete"]


class _Report(msgspec.Struct, frozen=True, kw_only=True, tag_field="report"):
    time: datetime
    policy: Policy
    credentials: Credentials | None
    pods: tuple[Verdict, ...]
    earlier_intents: tuple[EarlierIntent, ...] | None  # None if no history was asked
    more_earlier_intents: bool


class PlanReport(_Report, frozen=True, kw_only=True, tag="plan"):
    """What apply would do, with a reason for each Pod."""


class ApplyReport(_Report, frozen=True, kw_only=True, tag="apply"):
    """What apply did, and how good the evidence of it is."""

    credentials: Credentials
    operation_id: str
    run_id: str
    status: Status
    evidence_status: EvidenceStatus
    evidence_durability: Durability
    deletions: tuple[Deletion, ...]
    not_attempted: tuple[PodRef, ...]
    failure: Failure | None
