"""Placement's records: node evidence and decisions, and the commands for them and for policies.

These are only shapes. What a policy means is known to the evaluator alone.
"""

import hashlib
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Final, Literal, TypeVar

import msgspec

from capward.mesh.api.commands import Command, Event, Value
from capward.mesh.api.registry import Write
from capward.mesh.base.units import KIB
from capward.mesh.policy.records import Placement, PlacementMode, Policy, Profile
from capward.mesh.protocol.limits import ID_CHARS

R = TypeVar("R")

Detail = Annotated[str, msgspec.Meta(max_length=ID_CHARS)]
Verdict = Literal["allow", "deny", "indeterminate"]

EVIDENCE_BYTES: Final = 64 * KIB
FILTER_NODES: Final = 5000  # in one request; the most that Kubernetes supports


class Why(StrEnum):
    RULE_FAILED = "RULE_FAILED"
    RULE_ERROR = "RULE_ERROR"
    EVIDENCE_MISSING = "EVIDENCE_MISSING"
    EVIDENCE_INCOMPLETE = "EVIDENCE_INCOMPLETE"
    EVIDENCE_STALE = "EVIDENCE_STALE"
    SOURCE_NOT_ACCEPTED = "SOURCE_NOT_ACCEPTED"
    NODE_UID_CHANGED = "NODE_UID_CHANGED"
    INCARNATION_CHANGED = "INCARNATION_CHANGED"
    EVALUATOR_UNAVAILABLE = "EVALUATOR_UNAVAILABLE"


class NodeEvidence(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One observation of a node. `incarnation` changes when the node starts again."""

    node: str = ""
    node_uid: str = ""
    incarnation: str = ""
    source: str = ""
    observed_at: str = ""  # RFC 3339
    complete: bool = False
    facts: dict[str, Any] = {}
    devices: list[dict[str, Any]] = []


class Candidate(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A node, with the UID and incarnation that the asker knows it by, if it knows them."""

    node: Detail
    node_uid: Detail = ""
    incarnation: Detail = ""


class Reason(msgspec.Struct, frozen=True):
    code: str
    message: str


class Decision(msgspec.Struct, frozen=True):
    """`node_uid` and `incarnation` are the evidence's. An allow lasts until `valid_until`."""

    verdict: Verdict
    reasons: list[Reason]
    profile: Profile
    mode: PlacementMode
    policy: str
    node: str
    policy_digest: str = ""
    evidence_digest: str = ""
    node_uid: str = ""
    incarnation: str = ""
    valid_until: str | None = None


def digest_of(value: Policy | NodeEvidence) -> str:
    """SHA-256 of its key-sorted JSON."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def undecided(settings: Placement, policy: str, node: str, code: Why, message: str) -> Decision:
    """An indeterminate decision, for a caller that got no answer from the evaluator."""
    reasons = [Reason(code, message)]
    return Decision("indeterminate", reasons, settings.profile, settings.mode, policy, node)


def summary_of(decision: Decision) -> dict[str, Any]:
    """What the evidence log keeps of a decision."""
    fields = msgspec.structs.asdict(decision)
    fields["reasons"] = list(dict.fromkeys(reason.code for reason in decision.reasons))
    return {name: value for name, value in fields.items() if value}


class PutPolicy(Write[bool], frozen=True):
    """Answered with whether it is new."""

    policy: Policy


class DeletePolicy(Write[None], frozen=True):
    name: str


class ToEvaluator(Command[R], frozen=True):
    service: ClassVar[str] = "evaluator"


class CompilePolicy(ToEvaluator[None], frozen=True):
    policy: Policy


class StoreEvidence(ToEvaluator[None], frozen=True):
    """From the verifier, which has attested the collector."""

    evidence: NodeEvidence


class NodeReported(Event, frozen=True):
    """Its evidence was replaced or, without an incarnation, removed."""

    node: Candidate


class ForgetNode(ToEvaluator[None], frozen=True):
    node: str


class Evaluate(ToEvaluator[Decision], frozen=True):
    """Records nothing. Without `evidence`, the node's stored evidence is used."""

    policy: str | Policy
    candidate: Candidate
    evidence: NodeEvidence | None = None


class FilterNodes(ToEvaluator[list[Decision]], frozen=True):
    """On current policy and evidence. Answered once each changed verdict is recorded."""

    policy: str
    nodes: list[Candidate]
    enforced: bool = False  # the asker enforces, whatever the mesh's mode


class Binding(msgspec.Struct, frozen=True):
    """`operation` names the stored intent. It is empty unless the verdict is allow."""

    decision: Decision
    operation: str = ""


class IntendBinding(ToEvaluator[Binding], frozen=True):
    policy: str
    candidate: Candidate
    pod: dict[str, str]
    actor: str


class NodeView(Value, frozen=True):
    node: str
    evidence: NodeEvidence
    decisions: list[Decision]  # one for each policy


class ListNodes(ToEvaluator[list[NodeView]], frozen=True):
    pass
