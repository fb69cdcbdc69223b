"""Reading a submission: everything that can be checked without authority or its payload."""

import base64
import hashlib
from typing import Any, Final

import msgspec
from google.protobuf.message import DecodeError

from capward.errors import Code, Refusal, RefusedError
from capward.mesh.api.validator import Receipt, Submission
from capward.mesh.base.units import KIB
from capward.mesh.protocol import names, packets, payloads
from capward.mesh.protocol.limits import ID_CHARS, NAME_CHARS, REQUEST_BYTES, REQUEST_ITEMS
from capward.mesh.protocol.names import quoted
from capward.mesh.transport.intake import Arrival
from capward.wire import cap_pb2

BUDGET_TOKENS: Final = 10_000_000_000  # SDK workers drop a job with more, and say nothing
DEADLINE_MS: Final = 10 * 365 * 86400 * 1000  # a later deadline is none
KEY_CHARS: Final = 1024


class Candidate(msgspec.Struct, gc=False):
    """A job that has an id, and so can be given an outcome."""

    fields: dict[str, Any]  # of its Admission, as far as they are known
    topic: str
    source: str  # the key to read its payload from
    fault: Refusal | None
    inline: bytes = b""  # its payload, if that came with it
    is_stored: bool = False  # the dispatcher has it, or its refusal
    receipt: Receipt | None = None


def from_packet(arrival: Arrival) -> Candidate:
    """Raise RefusedError if there is no job to tell of the refusal."""
    packet = packets.parse(arrival.data)
    if packet.WhichOneof("payload") != "job_request":
        fault = packets.envelope_fault(packet) if arrival.data else None
        raise RefusedError(fault.code if fault else Code.MALFORMED_PACKET, "there is no job in it")
    found = candidate(packet.job_request, packet.trace_id, packets.actor_of(packet), arrival.at_ms)
    found.fault = packets.envelope_fault(packet) or found.fault
    return found


def from_submission(given: Submission, at_ms: int) -> Candidate:
    try:
        request = cap_pb2.JobRequest.FromString(given.request)
    except DecodeError:
        raise RefusedError(Code.MALFORMED_PACKET, "that is not a JobRequest") from None
    found = candidate(request, given.trace_id, given.actor, at_ms, given.payload, given.copy)
    found.fields |= {"wrapped": given.wrapped, "retry_of": given.retry_of}
    return found


def candidate(
    request: cap_pb2.JobRequest,
    trace_id: str,
    actor: str,
    at_ms: int,
    inline: bytes = b"",
    copy: str = "",
) -> Candidate:
    job_id, topic = request.job_id, request.topic
    if not names.is_id(job_id):
        code = Code.INVALID_ID if job_id else Code.MISSING_ID
        raise RefusedError(code, f"{quoted(job_id)} is not a job id. Use {names.ID_RULE}.")
    data = request.SerializeToString(deterministic=True)
    traceable = 0 < len(trace_id) <= ID_CHARS and trace_id.isprintable()
    fields: dict[str, Any] = {
        "id": job_id,
        "trace": trace_id if traceable else job_id,
        "actor": actor,
        "fingerprint": hashlib.blake2b(data, digest_size=12).hexdigest(),
        "topic": topic[:NAME_CHARS],
    }
    key = payloads.key_of(request.context_ptr)
    if len(data) <= REQUEST_BYTES:
        fields["request"] = base64.b64encode(data).decode()
    if not inline and key.startswith(payloads.CONTEXT) and len(key) <= KEY_CHARS:
        fields["original"] = key
    try:
        if trace_id and not traceable:
            raise RefusedError(
                Code.INVALID_ID, f"a trace id is 1 to {ID_CHARS} printable characters"
            )
        _check(request, len(data), has_payload=bool(inline or copy or "original" in fields))
        _describe(request, fields, at_ms)
    except RefusedError as error:
        return Candidate(fields, topic, "", error.refusal, inline)
    return Candidate(fields, topic, copy or key, None, inline)


def _invalid(message: str) -> RefusedError:
    return RefusedError(Code.INVALID_REQUEST, message)


def _check(request: cap_pb2.JobRequest, size: int, *, has_payload: bool) -> None:
    if size > REQUEST_BYTES:
        raise RefusedError(
            Code.PACKET_TOO_LARGE,
            f"the request has {size} bytes; the limit is {REQUEST_BYTES // KIB} KiB. "
            "Put data in the payload, not in labels or env.",
        )
    if not request.topic:
        raise RefusedError(Code.MISSING_ID, "the job names no topic")
    if not has_payload:
        raise RefusedError(
            Code.INVALID_POINTER,
            f"context_ptr is {quoted(request.context_ptr)}. Store the payload in Redis under "
            f"{payloads.CONTEXT}<name> and point at {payloads.pointer(payloads.CONTEXT)}<name>.",
        )
    if not 0 <= request.priority <= cap_pb2.JOB_PRIORITY_CRITICAL:
        raise _invalid(f"priority {request.priority} is none of CAP's")
    if request.step_index < 0:
        raise _invalid("step_index is negative")
    if len(request.labels) > REQUEST_ITEMS:
        raise _invalid(f"the job has more than {REQUEST_ITEMS} labels")


def _describe(request: cap_pb2.JobRequest, fields: dict[str, Any], at_ms: int) -> None:
    fields["priority"] = request.priority
    if request.HasField("budget"):
        budget = request.budget
        tokens = (budget.max_input_tokens, budget.max_output_tokens, budget.max_total_tokens)
        if min(*tokens, budget.deadline_ms) < 0 or max(tokens) > BUDGET_TOKENS:
            raise _invalid(f"budgets are from 0 to {BUDGET_TOKENS}, and a deadline not negative")
        if 0 < budget.deadline_ms <= DEADLINE_MS:
            fields["deadline"] = at_ms + budget.deadline_ms
    if not request.HasField("meta"):
        return
    meta = request.meta
    if max(len(meta.risk_tags), len(meta.requires)) > REQUEST_ITEMS:
        raise _invalid(f"the job has more than {REQUEST_ITEMS} risk tags or requirements")
    requires = sorted({need.strip().lower() for need in meta.requires} - {""})
    if not all(len(need) <= NAME_CHARS and need.isprintable() for need in requires):
        raise _invalid(f"each entry of requires is 1 to {NAME_CHARS} printable characters")
    fields["requires"] = tuple(requires)
    if key := meta.idempotency_key:
        if len(key) > ID_CHARS:
            raise _invalid(f"the idempotency key has more than {ID_CHARS} characters")
        scoped = msgspec.json.encode([request.tenant_id or meta.tenant_id, key])
        fields["idempotency"] = hashlib.sha256(scoped).hexdigest()
