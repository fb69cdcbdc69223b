"""Jobs. The gateway stores the input and submits the job; the validator makes every check."""

import asyncio
import math
import uuid
from typing import Annotated, Any

import msgspec
from litestar import get, post
from litestar.params import FromPath, FromQuery, HeaderParameter, JSONBody, QueryParameter, RawBody
from msgspec.structs import asdict

from capward.errors import Code, Refusal, RefusedError
from capward.mesh.api.dispatcher import CancelJob, JobView, ListJobs, ReadJob
from capward.mesh.api.validator import Receipt, Submission, SubmitJobs
from capward.mesh.base.backlog import BATCH_ITEMS
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.protocol import payloads
from capward.mesh.protocol.limits import PAYLOAD_BYTES
from capward.mesh.protocol.names import is_id, quoted
from capward.mesh.protocol.packets import STATUS_OF
from capward_gateway import parsing, stored_payloads, submissions
from capward_gateway.access import PUBLISHERS, READERS
from capward_gateway.calls import Call
from capward_gateway.parsing import Cursor, Filter, Limit, invalid, parse_body
from capward_gateway.problems import JobRefusedError, Problem
from capward_gateway.submissions import JobBody, StrictJobBody

IdempotencyKey = Annotated[
    str,
    HeaderParameter(
        name="Idempotency-Key", description="Used when the body has no `idempotency_key`."
    ),
]
TenantId = Annotated[
    str, HeaderParameter(name="X-Tenant-ID", description="Becomes the job's tenant.")
]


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

    context: stored_payloads.Value = stored_payloads.ABSENT
    result: stored_payloads.Value = stored_payloads.ABSENT
    error_status: str | None = None


class JobList(msgspec.Struct, frozen=True):
    items: list[JobSummary]
    next_cursor: str | None


class Cancelled(msgspec.Struct, frozen=True, omit_defaults=True):
    """A job that had ended keeps its state, and `reason` says so."""

    id: str
    state: str
    reason: str | None = None


@post("/jobs", roles=PUBLISHERS, status_code=200, errors=[429], not_json=Code.PAYLOAD_NOT_JSON)
async def submit_job(
    call: Call,
    data: JSONBody[JobBody],
    body: RawBody,
    *,
    dry_run: FromQuery[bool] = False,
    idempotency_key: IdempotencyKey = "",
    tenant: TenantId = "",
) -> Accepted:
    """Submit a job.

    The answer comes once the job is stored. A repeated idempotency key returns the first job.
    With `dry_run` it is only judged, and the answer has no ids.
    """
    job = checked(call, data, body, tenant=tenant, idempotency_key=idempotency_key)
    (receipt,) = await submit(call, [job], dry_run=dry_run)
    return accepted(receipt)


@post("/jobs/batch", roles=PUBLISHERS, status_code=200, not_json=Code.PAYLOAD_NOT_JSON)
async def submit_jobs(
    call: Call,
    data: JSONBody[BatchBody],
    *,
    dry_run: FromQuery[bool] = False,
    tenant: TenantId = "",
) -> BatchAnswer:
    """Submit several jobs, in order. Each is accepted or refused on its own."""
    found: list[JobBody | Problem] = []
    for raw in map(bytes, data.jobs):
        try:
            found.append(checked(call, parse_body(raw, JobBody), raw, tenant=tenant))
        except RefusedError as error:
            call.gateway.service.refuse(error.code)
            found.append(Problem.of(error.refusal))
    jobs = [each for each in found if isinstance(each, JobBody)]
    answers = map(_answer, await submit(call, jobs, dry_run=dry_run))
    return BatchAnswer([each if isinstance(each, Problem) else next(answers) for each in found])


def _answer(receipt: Receipt) -> Accepted | Problem:
    if receipt.refusal:
        return Problem.of(receipt.refusal, receipt.job_id or None)
    return accepted(receipt)


def checked(
    call: Call, job: JobBody, text: bytes, *, tenant: str, idempotency_key: str = ""
) -> JobBody:
    """Check the shape of `job`, which was parsed from `text`, and add what the headers say."""
    if job.payload:
        parse_body(text, StrictJobBody)
    submissions.check_shape(job)
    tenant = tenant or call.headers.get("x-cordum-tenant", "")
    return submissions.with_headers(job, tenant, idempotency_key)


async def submit(call: Call, bodies: list[JobBody], *, dry_run: bool = False) -> list[Receipt]:
    """Store each payload, then submit the jobs. One refused as `overloaded` keeps no payload."""
    retention = math.ceil(call.gateway.service.settings.retention_seconds)
    pipeline, now = call.gateway.redis.pipeline(transaction=False), rfc3339(now_ms())
    batch, stored_keys = [], []
    for body in bodies:
        job_id, trace_id = str(uuid.uuid4()), str(uuid.uuid4())
        value, request = submissions.stored_value(body, now), submissions.job_request(body, job_id)
        if not dry_run:
            stored_keys.append(key := payloads.CONTEXT + job_id)
            pipeline.set(key, value, ex=retention)
        elif len(value) > PAYLOAD_BYTES:
            raise payloads.too_large(len(value))
        parts = (request.SerializeToString(), trace_id, call.actor, not body.payload)
        batch.append(Submission(*parts, payload=value if dry_run else b""))
    await pipeline.execute()
    try:
        receipts = await call.ask(SubmitJobs(batch, dry_run=dry_run)) if batch else []
    except RefusedError as error:
        # After any other error the jobs may have been stored.
        if error.code == Code.OVERLOADED:
            await _delete_payloads(call, stored_keys)
        raise
    # Matched by position: after a repeated idempotency key, a receipt has the earlier job's id.
    unused = [
        key
        for key, receipt in zip(stored_keys, receipts, strict=not dry_run)
        if key != payloads.CONTEXT + receipt.job_id
        or (receipt.refusal and receipt.refusal.code == Code.OVERLOADED)
    ]
    await _delete_payloads(call, unused)
    return receipts


async def _delete_payloads(call: Call, keys: list[str]) -> None:
    """If Redis is down they are left to expire, so that the caller still gets its receipts."""
    try:
        if keys:
            await call.gateway.redis.unlink(*keys)
    except Exception as error:
        if not call.gateway.service.is_outage(error):
            raise
        call.gateway.service.log_outage(error)


@get("/jobs", roles=READERS)
async def list_jobs(
    call: Call,
    *,
    limit: Limit = 50,
    cursor: Cursor = None,
    job_state: Annotated[str, QueryParameter(name="state", max_length=parsing.FILTER_CHARS)] = "",
    topic: Filter = "",
    tenant: Filter = "",
    worker: Filter = "",
) -> JobList:
    """List jobs, newest first.

    A filtered page may be short, or empty, before the end: go on while there is a `next_cursor`.
    """
    state = job_state.upper()
    if state and state not in STATUS_OF and state != "APPROVAL_REQUIRED":
        raise invalid(
            f"{quoted(job_state)} is not a job state. Use PENDING, DISPATCHED, RUNNING, "
            "SUCCEEDED, FAILED, CANCELLED, TIMEOUT or DENIED."
        )
    return await page_of_jobs(call, ListJobs(limit, cursor, state, topic, worker), tenant)


async def page_of_jobs(call: Call, command: ListJobs, tenant: str = "") -> JobList:
    page = await call.ask(command)
    items = [JobSummary(**asdict(job)) for job in page.items if tenant in ("", job.tenant)]
    return JobList(items, parsing.next_cursor(page))


@get("/jobs/{job_id:str}", roles=READERS, errors=[404])
async def get_job(call: Call, job_id: FromPath[str]) -> Job:
    """Read a job, with its input and its result."""
    job = await call.ask(ReadJob(known_id(job_id)))
    # A pointer that was refused may name the validator's copy of another job's input.
    inputs = () if job.error_code == Code.INVALID_POINTER else (payloads.CONTEXT, payloads.INPUT)
    redis = call.gateway.redis
    context, result = await asyncio.gather(
        stored_payloads.read_json(redis, job.context_ptr, inputs),
        stored_payloads.read_json(redis, job.result_ptr or "", (payloads.RESULT, payloads.OUTPUT)),
    )
    status = job.state if job.error_code else None
    return Job(**asdict(job), context=context, result=result, error_status=status)


@post("/jobs/{job_id:str}/cancel", roles=PUBLISHERS, status_code=200, errors=[404])
async def cancel_job(call: Call, job_id: FromPath[str], *, reason: Filter = "") -> Cancelled:
    """Cancel a job."""
    outcome = await call.ask(CancelJob(known_id(job_id), call.actor, reason))
    return Cancelled(job_id, outcome.state, None if outcome.changed else "the job had ended")


def accepted(receipt: Receipt) -> Accepted:
    if receipt.refusal:
        raise JobRefusedError(receipt.refusal, receipt.job_id or None)
    return Accepted(receipt.job_id, receipt.trace_id, receipt.state, receipt.warnings)


def known_id(job_id: str) -> str:
    """Answer 404 for text that cannot be a job id, without asking the dispatcher."""
    if not is_id(job_id):
        raise RefusedError(Code.NOT_FOUND, f"there is no job {quoted(job_id)}")
    return job_id
