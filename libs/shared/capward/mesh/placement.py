"""What is said about placement: policies, node evidence, decisions, and the commands for them.

These are only shapes. What a policy means is known to the evaluator alone.
"""

import hashlib
from enum import StrEnum
from typing import Any, Final, Literal

import msgspec

from capward.mesh.limits import KIB
from capward.mesh.records import PlacementMode, Policy, Profile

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

    node: str
    node_uid: str = ""
    incarnation: str = ""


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
