"""Jobs. The gateway stores the input and asks; the validator does all the judging."""

import asyncio
import math
import uuid
from typing import Annotated, Any, Final

import msgspec

from capward.errors import Code, Refusal, RefusedError
from capward.mesh.api.dispatcher import CancelJob, JobView, ListJobs, ReadJob
from capward.mesh.api.validator import Receipt, Submission, SubmitJobs
from capward.mesh.base.backlog import BATCH_ITEMS
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.protocol import payloads
from capward.mesh.protocol.limits import PAYLOAD_BYTES
from capward.mesh.protocol.names import is_id, quoted
from capward.mesh.protocol.packets import STATUS_OF
from capward_gateway import stored, submissions
from capward_gateway.access import EVERYONE, PUBLISHERS
from capward_gateway.parsing import Cursor, DryRun, Filter, Limit, parse_body
from capward_gateway.problems import JobRefusedError, Problem
from capward_gateway.routing import Call, Routes
from capward_gateway.submissions import JobBody, StrictJobBody

_SUBMIT_HEADERS: Final = {
    "Idempotency-Key": "Used when the body has no `idempotency_key`.",
    "X-Tenant-ID": "Becomes the job's tenant.",
}

routes = Routes()


class Accepted(msgspec.Struct, frozen=True, omit_defaults=True):
    """The job is stored. `warnings` say what a stricter setting would have refused."""

    job_id: str
    trace_id: str
    state: str
    warnings: tuple[Refusal, ...] = ()


class BatchBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each of `jobs` is what `POST /jobs` takes."""

    jobs: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=BATCH_ITEMS)]


class BatchAnswer(msgspec.Struct, frozen=True):
    """For each job, the body that `POST /jobs` would have answered with, an error's too."""

    items: list[Any]


class JobSummary(JobView, frozen=True, omit_defaults=True):
    """`waiting` says why it has no worker yet."""


class Job(JobSummary, frozen=True):
    """`context` and `result` are the stored values, while they exist and are JSON."""

    context: stored.Value = stored.ABSENT
    result: stored.Value = stored.ABSENT
    error_status: str | None = None


class JobQuery(msgspec.Struct, frozen=True):
    limit: Limit = 50
    cursor: Cursor | None = None
    state: Filter = ""
    topic: Filter = ""
    tenant: Filter = ""
    worker: Filter = ""


class JobList(msgspec.Struct, frozen=True):
    items: list[JobSummary]
    next_cursor: str | None


class CancelQuery(msgspec.Struct, frozen=True):
    reason: Filter = ""


class Cancelled(msgspec.Struct, frozen=True, omit_defaults=True):
    """A job that had ended keeps its state, and `reason` says so."""

    id: str
    state: str
    reason: str | None = None


@routes.add(
    "POST", "/jobs", PUBLISHERS, 429, headers=_SUBMIT_HEADERS, malformed=Code.PAYLOAD_NOT_JSON
)
async def submit_job(call: Call, query: DryRun, body: JobBody) -> Accepted:
    """Submit a job.

    The answer comes once the job is stored. A repeated idempotency key returns the first job.
    With `dry_run` it is only judged, and the answer has no ids.
    """
    (receipt,) = await submit(call, [checked(call, body, call.data)], query.dry_run)
    return accepted(receipt)


@routes.add("POST", "/jobs/batch", PUBLISHERS, malformed=Code.PAYLOAD_NOT_JSON)
async def submit_jobs(call: Call, query: DryRun, body: BatchBody) -> BatchAnswer:
    """Submit several jobs, in order. Each is accepted or refused on its own."""
    found: list[JobBody | Problem] = []
    for raw in body.jobs:
        try:
            found.append(checked(call, parse_body(bytes(raw), JobBody), bytes(raw), own_key=True))
        except RefusedError as error:
            call.gateway.service.refuse(error.code)
            found.append(Problem.of(error.refusal))
    receipts = iter(
        await submit(call, [each for each in found if isinstance(each, JobBody)], query.dry_run)
    )

    def answer(receipt: Receipt) -> Any:
        return (
            Problem.of(receipt.refusal, receipt.job_id or None)
            if receipt.refusal
            else accepted(receipt)
        )

    return BatchAnswer([e if isinstance(e, Problem) else answer(next(receipts)) for e in found])


def checked(call: Call, body: JobBody, data: bytes, own_key: bool = False) -> JobBody:
    if body.payload:
        parse_body(data, StrictJobBody)
    submissions.check_shape(body)
    key = "" if own_key else call.headers.get("idempotency-key", "")
    tenant = call.headers.get("x-tenant-id") or call.headers.get("x-cordum-tenant", "")
    return submissions.with_headers(body, tenant, key)


async def submit(call: Call, bodies: list[JobBody], dry_run: bool = False) -> list[Receipt]:
    retention = math.ceil(call.gateway.service.settings.retention_seconds)
    pipeline, now = call.gateway.redis.pipeline(transaction=False), rfc3339(now_ms())
    batch = []
    for body in bodies:
        job_id, trace_id = str(uuid.uuid4()), str(uuid.uuid4())
        value, request = submissions.stored_value(body, now), submissions.job_request(body, job_id)
        if not dry_run:
            pipeline.set(payloads.CONTEXT + job_id, value, ex=retention)
        elif len(value) > PAYLOAD_BYTES:
            raise payloads.too_large(len(value))
        parts = (request.SerializeToString(), trace_id, call.actor, not body.payload)
        batch.append(Submission(*parts, payload=value if dry_run else b""))
    await pipeline.execute()
    return await call.ask(SubmitJobs(batch, dry_run)) if batch else []


@routes.add("GET", "/jobs", EVERYONE)
async def list_jobs(call: Call, query: JobQuery) -> JobList:
    """List jobs, newest first.

    A filtered page may be short, or empty, before the end: go on while there is a `next_cursor`.
    """
    state = query.state.upper()
    if state and state not in STATUS_OF and state != "APPROVAL_REQUIRED":
        raise RefusedError(
            Code.INVALID_REQUEST,
            f"{quoted(query.state)} is not a job state. Use PENDING, DISPATCHED, RUNNING, "
            "SUCCEEDED, FAILED, CANCELLED, TIMEOUT or DENIED.",
        )
    page = await call.ask(ListJobs(query.limit, query.cursor, state, query.topic, query.worker))
    return JobList(
        [
            JobSummary(**msgspec.structs.asdict(job))
            for job in page.items
            if query.tenant in ("", job.tenant)
        ],
        None if page.next_cursor is None else str(page.next_cursor),
    )


@routes.add("GET", "/jobs/{job_id:str}", EVERYONE, 404)
async def get_job(call: Call, job_id: str) -> Job:
    """Read a job, with its input and its result."""
    job = await call.ask(ReadJob(known_id(job_id)))
    # A pointer that was refused may name another job's sealed input.
    inputs = () if job.error_code == Code.INVALID_POINTER else (payloads.CONTEXT, payloads.INPUT)
    redis = call.gateway.redis
    context, result = await asyncio.gather(
        stored.read_json(redis, job.context_ptr, inputs),
        stored.read_json(redis, job.result_ptr or "", (payloads.RESULT, payloads.OUTPUT)),
    )
    return Job(
        **msgspec.structs.asdict(job),
        context=context,
        result=result,
        error_status=job.state if job.error_code else None,
    )


@routes.add("POST", "/jobs/{job_id:str}/cancel", PUBLISHERS, 404)
async def cancel_job(call: Call, job_id: str, query: CancelQuery) -> Cancelled:
    """Cancel a job."""
    outcome = await call.ask(CancelJob(known_id(job_id), call.actor, query.reason))
    return Cancelled(job_id, outcome.state, None if outcome.changed else "the job had ended")


def accepted(receipt: Receipt) -> Accepted:
    if receipt.refusal:
        raise JobRefusedError(receipt.refusal, receipt.job_id or None)
    return Accepted(receipt.job_id, receipt.trace_id, receipt.state, receipt.warnings)


def known_id(job_id: str) -> str:
    """Keep text that can be no job's id off the bus."""
    if not is_id(job_id):
        raise RefusedError(Code.NOT_FOUND, f"there is no job {quoted(job_id)}")
    return job_id
