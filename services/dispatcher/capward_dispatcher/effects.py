"""What an outbox entry stands for: evidence records first, then packets. No I/O."""

from binascii import a2b_base64
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from capward.mesh.base.times import rfc3339
from capward.mesh.edge.placement import Decision, summary_of
from capward.mesh.policy.authority import SCHEDULER_ID
from capward.mesh.protocol import packets, payloads, subjects
from capward.mesh.protocol.limits import BUNDLE_BYTES
from capward.mesh.transport.evidence import FORMAT_VERSION, Kind, Record
from capward.wire.packet_pb2 import BusPacket
from capward_dispatcher import jobs
from capward_dispatcher.jobs import Job
from capward_dispatcher.ledger import Entry


def records(entry: Entry, placements: Mapping[str, Decision] = {}) -> Iterator[Record]:
    """`placements` are the decisions on attempts whose topic names a policy, by nonce."""
    version, time = FORMAT_VERSION, rfc3339(entry.at_ms)
    for event in entry.events:
        kind, job = event.kind, event.job
        head = (job.id, job.topic)
        if kind == "admitted":
            code = job.warnings[0].code if job.warnings else ""
            yield Record(
                version, time, Kind.JOB_ADMITTED, *head, "", job.actor, "", code, _input(job)
            )
        elif kind == "send":
            detail: dict[str, Any] = {"attempt": job.attempts}
            code = ""
            if decision := placements.get(job.nonce):
                detail["placement"] = summary_of(decision)
                code = decision.reasons[0].code if decision.reasons else ""
            yield Record(
                version, time, Kind.JOB_DISPATCH, *head, job.worker, "", job.nonce, code, detail
            )
        elif kind == "outcome":
            worker, nonce = (job.worker, job.nonce) if job.attempts else ("", "")
            who = (worker, job.ended_by, nonce)
            yield Record(version, time, Kind.JOB_OUTCOME, *head, *who, job.code, _output(job))
        elif kind in ("refused", "turned_away"):
            who = ("", job.actor, "")
            yield Record(version, time, Kind.JOB_REFUSED, *head, *who, job.code, _input(job))
        elif kind == "attempt_ended":
            who = (job.worker, "", job.nonce)
            yield Record(version, time, Kind.JOB_ATTEMPT_ENDED, *head, *who, event.code)
        elif kind == "letter_deleted":
            yield Record(version, time, Kind.DEAD_LETTER_DELETED, job.id, actor=job.actor)


class _Input(msgspec.Struct, omit_defaults=True, gc=False):
    trace: str = ""
    payload: str = ""
    schema: str = ""
    retry_of: str = ""
    warnings: list[str] | None = None


class _Output(msgspec.Struct, omit_defaults=True, gc=False):
    state: str = ""
    attempts: int = 0
    result: str = ""
    schema: str = ""
    warnings: list[str] | None = None


def _input(job: Job) -> Any:
    warnings = [warning.code for warning in job.warnings] if job.warnings else None
    return _Input(job.trace, job.digest, job.schema_digest, job.retry_of, warnings)


def _output(job: Job) -> Any:
    warnings = [job.output_warning.code] if job.output_warning else None
    return _Output(job.state, job.attempts, job.output_digest, job.output_schema, warnings)


def announcements(entry: Entry, sender: str) -> Iterator[tuple[str, bytes]]:
    """Subjects and packets that may be sent again without harm. A repeat is byte for byte."""
    outcomes = []
    for event in entry.events:
        kind, job = event.kind, event.job
        if kind in ("outcome", "refused", "repeat"):
            packet = packets.envelope(sender, job.trace, job.updated)
            jobs.fill_outcome(job, sender, packet.job_result, packet.mesh.outcome)
            outcomes.append(packet.SerializeToString())
        elif kind == "progress":
            packet = packets.envelope(sender, job.trace, job.updated)
            jobs.fill_progress(job, packet.job_progress)
            yield subjects.VERIFIED_PROGRESS, packet.SerializeToString()
        elif kind == "stop":
            packet = packets.envelope(sender, job.attempt_id, entry.at_ms)
            cancel = packet.job_cancel
            cancel.job_id, cancel.requested_by = job.id, job.ended_by or sender
            cancel.reason, cancel.dispatch.dispatch_id = "the attempt is closed", job.attempt_id
            yield subjects.worker_control(job.worker), packet.SerializeToString()
    for group in packets.split_by_bytes(outcomes, len, BUNDLE_BYTES):
        yield subjects.OUTCOMES, packets.bundle(sender, group).SerializeToString()
        for data in group:
            yield subjects.OUTCOME, data


def dispatch(job: Job) -> BusPacket:
    """A fresh envelope around the request, which now points at the sealed payload."""
    attempt_id = job.attempt_id
    packet = packets.envelope(SCHEDULER_ID, attempt_id, job.sent)
    request = packet.job_request
    request.MergeFromString(a2b_base64(job.request))
    request.context_ptr = payloads.pointer(job.input)
    request.ClearField("context_ref")  # it would name bytes that nobody judged
    identity = request.dispatch
    identity.dispatch_id, identity.attempt = attempt_id, job.attempts
    identity.assigned_worker_id = job.worker
    attempt = packet.mesh.attempt
    attempt.job_trace_id = job.trace
    attempt.time_left_ms = (
        min(job.timeout, job.deadline - job.sent) if job.deadline else job.timeout
    )
    return packet
