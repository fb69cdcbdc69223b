"""From a policy and a node's evidence to a decision. No I/O: the offline check runs this too."""

from collections.abc import Iterator
from datetime import datetime
from typing import Final

from capward.mesh.base.times import rfc3339
from capward.mesh.edge import placement
from capward.mesh.edge.placement import Candidate, Decision, NodeEvidence, Reason, Why
from capward.mesh.policy.records import Placement
from capward.mesh.protocol.names import quoted
from capward_evaluator.rules import Compiled, Fault

MOCK: Final = "mock"
NAMED_DEVICES: Final = 16  # in one reason
POLICIES_KEPT: Final = 32  # for each node

# These reasons make the verdict `deny`. With only other reasons it is `indeterminate`.
_DENIALS: Final = frozenset(
    {Why.RULE_FAILED, Why.SOURCE_NOT_ACCEPTED, Why.NODE_UID_CHANGED, Why.INCARNATION_CHANGED}
)


def moment_of(text: str) -> int | None:
    """Unix milliseconds, or None unless the text is a time with a zone."""
    try:
        moment = datetime.fromisoformat(text.upper())
        return round(moment.timestamp() * 1000) if moment.tzinfo and moment.year < 9000 else None
    except (ValueError, OverflowError):
        return None


class Observation:
    """A node's evidence, with its digest, its time and its cached findings for each policy."""

    def __init__(self, evidence: NodeEvidence, digest: str = "") -> None:
        self.evidence = evidence
        self.digest = digest or placement.digest_of(evidence)
        self.at_ms = moment_of(evidence.observed_at)
        self._findings: dict[str, tuple[list[Reason], str | None]] = {}

    def against(self, rules: Compiled) -> tuple[list[Reason], str | None]:
        """The reasons against it that do not depend on the clock, and when it goes stale."""
        if (found := self._findings.get(rules.digest)) is None:
            if len(self._findings) >= POLICIES_KEPT:
                self._findings.clear()
            reasons = [*self._gaps(rules), *_broken_rules(rules, self.evidence)]
            life = 1000 * rules.policy.max_age_seconds
            until = rfc3339(self.at_ms + life) if self.at_ms and self.at_ms > 0 else None
            found = self._findings[rules.digest] = reasons, until
        return found

    def _gaps(self, rules: Compiled) -> Iterator[Reason]:
        evidence, code = self.evidence, Why.EVIDENCE_INCOMPLETE
        if not evidence.complete:
            yield Reason(code, "the collector does not say that it saw everything")
        for name in ("node", "incarnation"):
            if not getattr(evidence, name):
                yield Reason(code, f"the evidence names no {name}")
        if self.at_ms is None:
            yield Reason(code, "observed_at is not an RFC 3339 time with a zone")
        if rules.device and not evidence.devices:
            yield Reason(code, "the policy has device rules, and the evidence lists no device")
        if not all(isinstance(each.get("id"), str) and each["id"] for each in evidence.devices):
            yield Reason(code, "a device has no id")


def _broken_rules(rules: Compiled, evidence: NodeEvidence) -> Iterator[Reason]:
    node = {"node": evidence.facts}
    for rule in rules.node:
        if fault := rule.fault(node):
            yield Reason(fault[0], f"{rule.title} {fault[1]}")
    devices = [{"node": evidence.facts, "device": device} for device in evidence.devices]
    for rule in rules.device:
        faults: dict[Fault, list[str]] = {}
        for variables in devices:
            if fault := rule.fault(variables):
                faults.setdefault(fault, []).append(quoted(str(variables["device"].get("id")), 64))
        for (code, words), ids in faults.items():
            more = f" and {len(ids) - NAMED_DEVICES} more" if len(ids) > NAMED_DEVICES else ""
            yield Reason(code, f"{rule.title} {words}, for {', '.join(ids[:NAMED_DEVICES])}{more}")


def _mismatches(
    rules: Compiled, seen: Observation, asked: Candidate, settings: Placement, now_ms: int
) -> Iterator[Reason]:
    policy, evidence = rules.policy, seen.evidence
    if evidence.source.lower() == MOCK and settings.profile != "lab-simulated":
        yield Reason(Why.SOURCE_NOT_ACCEPTED, "the production profile never accepts source mock")
    elif evidence.source not in policy.accepted_sources:
        message = f"policy {policy.name} does not accept source {quoted(evidence.source)}"
        yield Reason(Why.SOURCE_NOT_ACCEPTED, message)
    if asked.node != evidence.node:
        yield Reason(Why.EVIDENCE_MISSING, f"the evidence is about node {quoted(evidence.node)}")
    for code, what, known, observed in (
        (Why.NODE_UID_CHANGED, "UID", asked.node_uid, evidence.node_uid),
        (Why.INCARNATION_CHANGED, "incarnation", asked.incarnation, evidence.incarnation),
    ):
        if known and known != observed:
            message = f"the node's {what} is {quoted(known)}, and the evidence's {quoted(observed)}"
            yield Reason(code, message)
    if seen.at_ms is not None:
        if seen.at_ms > now_ms:
            yield Reason(Why.EVIDENCE_STALE, "observed_at lies in the future. Check the clocks.")
        elif now_ms - seen.at_ms >= 1000 * policy.max_age_seconds:
            age = f"the limit of {policy.max_age_seconds} s"
            message = f"the evidence of {evidence.observed_at} is past {age}"
            yield Reason(Why.EVIDENCE_STALE, message)


def decide(
    rules: Compiled, seen: Observation | None, asked: Candidate, settings: Placement, now_ms: int
) -> Decision:
    about = (settings.profile, settings.mode, rules.policy.name, asked.node, rules.digest)
    if seen is None:
        message = f"no collector has reported on node {quoted(asked.node)}"
        return Decision("indeterminate", [Reason(Why.EVIDENCE_MISSING, message)], *about)
    findings, until = seen.against(rules)
    reasons = [*_mismatches(rules, seen, asked, settings, now_ms), *findings]
    verdict: placement.Verdict = "allow"
    if reasons:
        verdict = "deny" if any(each.code in _DENIALS for each in reasons) else "indeterminate"
    identity = (seen.digest, seen.evidence.node_uid, seen.evidence.incarnation)
    return Decision(verdict, reasons, *about, *identity, None if reasons else until)
