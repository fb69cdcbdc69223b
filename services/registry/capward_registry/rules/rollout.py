"""The three phases from observing to full enforcement, and who would break on the way. No I/O."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from capward.errors import Code
from capward.mesh.api.evidence import Tally
from capward.mesh.api.projector import WorkerPreview
from capward.mesh.api.registry import Finding, Target
from capward.mesh.base.times import rfc3339
from capward.mesh.policy import advice, attestation, eligibility
from capward.mesh.policy.authority import FLAGS, Authority, member
from capward.mesh.policy.records import Flags, load
from capward.mesh.protocol.names import is_topic, quoted
from capward.mesh.protocol.workers import Standing
from capward.mesh.transport.evidence import Kind
from capward_registry.rules.defaults import MODES
from capward_registry.rules.draft import Draft
from capward_registry.rules.state import DEFAULT_KEY, Edit, Plan, State

LAST_PHASE: Final = 3
HISTORY: Final = "rollout"  # in the default document: the flags with which each phase was left


def phase_of(flags: Flags) -> int:
    """0 is before the first: payloads are not even looked at."""
    if flags.worker_attestation != "enforce":
        return 0 if flags.schema_enforcement == "off" else 1
    return 3 if flags.schema_enforcement == "enforce" and not flags.grandfathered else 2


def next_phase(flags: Flags) -> int:
    return min(phase_of(flags) + 1, LAST_PHASE)


def flags_for(phase: int, now: Flags, target: Target, seen: Iterable[str] = ()) -> Flags:
    """Going forward loosens nothing. `seen` are the workers without a credential."""
    if phase >= LAST_PHASE:
        return Flags("enforce", "enforce", target.readiness or now.worker_readiness_required)
    flags = replace(now, schema_enforcement="warn") if now.schema_enforcement == "off" else now
    if phase == 1:
        return flags
    added = frozenset(seen) if target.grandfather else frozenset()
    return replace(flags, worker_attestation="enforce", grandfathered=now.grandfathered | added)


def _stored(flags: Flags) -> dict[str, Any]:
    return msgspec.structs.asdict(flags) | {"grandfathered": sorted(flags.grandfathered)}


def advance(state: State, now: Flags, then: Flags) -> Plan:
    draft = Draft(state)
    if phase_of(then) > phase_of(now):
        history = member(state.data(DEFAULT_KEY), HISTORY) | {str(phase_of(now)): _stored(now)}
        draft.add([Edit(DEFAULT_KEY, HISTORY, history)])
    draft.merge(FLAGS, _stored(then))
    return draft.plan()


def reverse(state: State, now: Flags, phase: int | None) -> Plan:
    """Go back to the flags that the phase had, if they are known. No other service is asked."""
    current = phase_of(now)
    phase = max(1, min(phase or LAST_PHASE, current - 1))
    flags = Flags("warn", "enforce") if phase == 2 else Flags()
    saved: Any = member(state.data(DEFAULT_KEY), HISTORY).get(str(phase))
    with suppress(msgspec.ValidationError):
        if current > phase and phase_of(earlier := load(Flags, saved)) == phase:
            flags = earlier
    # What has been loosened since stays so: going back must break nobody.
    flags = Flags(
        min(flags.schema_enforcement, now.schema_enforcement, key=MODES.index),
        min(flags.worker_attestation, now.worker_attestation, key=MODES.index),
        flags.worker_readiness_required and now.worker_readiness_required,
        flags.grandfathered | (now.grandfathered if phase == 2 else frozenset()),
    )
    draft = Draft(state)
    draft.merge(FLAGS, _stored(flags))
    return draft.plan(flags)


def worker_findings(then: Authority, preview: WorkerPreview) -> Iterator[Finding]:
    now, later = preview.now, preview.then
    if later.reason == Code.WORKER_REVOKED:
        return
    refused = now.standing == Standing.REFUSED
    aside = " It is shut out already." if refused else "" if now.liveness else " It is offline."

    def finding(kind: str, message: str, fix: str, count: int = 0, *, breaks: bool) -> Finding:
        seen = rfc3339(now.last_heartbeat_ms)
        counted = count or preview.heartbeats
        return Finding(
            kind, now.worker_id, breaks and not aside, message + aside, fix, counted, seen
        )

    def fix_for(code: str) -> str:
        return advice.worded(code, then, later).message

    enforced = then.flags.worker_attestation == "enforce"
    if later.reason in attestation.TOKEN_FAULTS:
        breaks = later.standing == Standing.REFUSED
        effect = "would be refused" if breaks else "would still be let in"
        message = f"{later.reason}: it {effect}."
        yield finding("unattested_worker", message, fix_for(later.reason), breaks=breaks)
    elif preview.heartbeat_token_only:
        yield finding(
            "token_only_in_heartbeats",
            "only its heartbeats carry its token, so under enforce its results are refused.",
            "put the token in BusPacket.auth_token; for an SDK Agent, use capward.sdk.with_token",
            preview.bare_reports,
            breaks=enforced,
        )
    if credential := then.credential_for(now.worker_id):
        applies = then.flags.worker_attestation != "off"
        if now.pool not in credential.allowed_pools:
            message = f"it claims pool {quoted(now.pool)}, and would get no jobs."
            yield finding(
                "pool_not_allowed", message, fix_for(Code.POOL_NOT_ALLOWED), breaks=applies
            )
        claimed = [name for name in now.ready_topics or now.topics if name in then.topics]
        if lost := [t for t in claimed if not eligibility.allows(credential.allowed_topics, t)]:
            fix = advice.worded(Code.TOPIC_NOT_ALLOWED, then, later, then.topics[lost[0]]).message
            yield finding(
                "topic_not_allowed", f"it would get no {', '.join(lost[:5])}.", fix, breaks=applies
            )
    if not now.ready_topics and not (refused and preview.shook_hands):
        breaks = then.flags.worker_readiness_required and not preview.shook_hands
        said = (
            "its handshake names no topics" if preview.shook_hands else "it has sent no handshake"
        )
        effect = "would get no jobs" if breaks else "gets every topic of its pool"
        fix = "send a handshake with ready_topics; SDK Agents do when they start"
        yield finding("no_ready_topics", f"{said}, and it {effect}.", fix, breaks=breaks)


def topic_findings(now: Authority, then: Authority, tallies: list[Tally]) -> Iterator[Finding]:
    for tally in tallies:
        topic, seen = now.topics.get(tally.topic), (tally.count, tally.last_seen)
        if tally.code == Code.UNKNOWN_TOPIC and topic is None:
            possible = is_topic(tally.topic)
            fix = (
                f"capward topic add {tally.topic} --pool POOL" if possible else "fix the publisher"
            )
            message = f"{tally.actor} submits jobs to it, and they are refused."
            yield Finding("unregistered_topic", tally.topic, possible, message, fix, *seen)
        elif tally.code == Code.SCHEMA_VALIDATION_FAILED and topic and topic.status != "disabled":
            side = "output" if tally.kind == Kind.JOB_OUTCOME else "input"
            schema_id = getattr(topic, f"{side}_schema_id")
            if (entry := now.schemas.get(schema_id or "")) and entry.digest == tally.schema:
                breaks = then.schema_mode(topic) == "enforce" != now.schema_mode(topic)
                # A submitter chose the id, and an operator may paste this into a shell.
                plain = shlex.quote(tally.job) == tally.job and not tally.job.startswith("-")
                yield Finding(
                    "failing_payloads",
                    topic.name,
                    breaks,
                    f"{side}s from {tally.actor} break schema {schema_id}.",
                    f"see `capward job show {tally.job if plain else 'ID'}`; "
                    "fix the sender or the schema, or keep "
                    f"warning with `capward topic add {topic.name} --schema-mode warn`",
                    *seen,
                )
    for name, topic in sorted(now.topics.items()):
        if topic.status == "disabled":
            continue
        if not topic.input_schema_id:
            fix = f"capward topic add {name} --input-schema ID"
            message = "it takes any payload in every phase."
            yield Finding("no_schema", name, breaks=False, message=message, fix=fix)
        bound = topic.input_schema_id or topic.output_schema_id
        if bound and now.schema_mode(topic) == "off" and then.schema_mode(topic) == "enforce":
            message = "its payloads are not checked now, so nobody knows which would fail."
            fix = "run with schema_enforcement=warn for a while"
            yield Finding("payloads_unchecked", name, breaks=True, message=message, fix=fix)
