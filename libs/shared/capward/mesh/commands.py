"""Commands and events between services, with the types of their answers.

A command is answered by one replica of its service, with a value or a refusal. An event
goes to everyone who listens. Both travel as JSON in a BusPacket's `mesh.call`.
"""

from typing import Any, ClassVar, Generic, TypeVar, get_args

import msgspec

from capward.errors import Refusal, Violation
from capward.mesh.authority import Change, Revision
from capward.mesh.records import Role, TopicRegistration
from capward.mesh.workers import WorkerSnapshot

R = TypeVar("R")
T = TypeVar("T")


class Value(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Event(Value, frozen=True):
    pass


class Command(Value, Generic[R], frozen=True):
    service: ClassVar[str]
    holds_work: ClassVar[bool] = False  # jobs wait for its answer, and it is safe to repeat

    @classmethod
    def answer_type(cls) -> Any:
        return get_args(vars(cls)["__orig_bases__"][0])[0]


class Listing(msgspec.Struct, Generic[T], frozen=True):
    """Newest first. Pass `next_cursor` back for more; it is None at the end."""

    items: list[T]
    next_cursor: int | None = None


# The registry.


class ToRegistry(Command[R], frozen=True):
    service: ClassVar[str] = "registry"


class Write(ToRegistry[R], frozen=True, kw_only=True):
    """Answered once the change is stored, announced and in the evidence."""

    actor: str


class AuthorityAnnounced(Event, frozen=True):
    """Sent after each write and twice a second.

    `changes` lead from the revision before to this one. They are None when there is no
    news or too much for one packet; a replica that differs then reads everything again.
    """

    revision: Revision
    changes: list[Change] | None = None


class AuthorityCopy(Value, frozen=True):
    revision: Revision
    entries: list[Change]


class ReadRevision(ToRegistry[Revision], frozen=True):
    """Answered from Redis, so it is never behind an acknowledged write."""


class ReadAuthority(ToRegistry[AuthorityCopy], frozen=True):
    holds_work: ClassVar[bool] = True


class SchemaBundle(Value, frozen=True):
    """A schema and all that it refers to, by schema id."""

    schemas: dict[str, Any]
    digests: dict[str, str]


class ReadSchemaBundle(ToRegistry[SchemaBundle], frozen=True):
    holds_work: ClassVar[bool] = True
    id: str


class ReadSchemas(ToRegistry[dict[str, Any]], frozen=True):
    """The texts of those of these schemas that exist."""

    ids: list[str]


class PutSchema(Write[None], frozen=True):
    id: str
    schema: Any


class DeleteSchema(Write[None], frozen=True):
    id: str


class TopicStored(Value, frozen=True):
    topic: TopicRegistration
    created: bool


class PutTopic(Write[TopicStored], frozen=True):
    topic: TopicRegistration


class DeleteTopic(Write[None], frozen=True):
    name: str


class CredentialIssued(Value, frozen=True):
    token: str
    record: dict[str, Any]  # as stored, less its hashes
    created: bool


class IssueCredential(Write[CredentialIssued], frozen=True):
    """Creates the credential, or rotates it and clears a revocation."""

    worker_id: str
    allowed_pools: tuple[str, ...] = ()
    allowed_topics: tuple[str, ...] = ()
    submit_topics: tuple[str, ...] = ()
    expires_at: str | None = None
    overlap_seconds: float = 0  # for which the token before still counts
    proof_public_key: str | None = (
        None  # from here on, fields stay as they are unless given; "" clears
    )
    proof_key_id: str | None = None
    agent_id: str | None = None
    tenant_id: str | None = None
    node: str | None = None
    evidence_source: str | None = None
    node_link: bool | None = None


class RevokeCredential(Write[None], frozen=True):
    worker_id: str


class ReadSigningKey(ToRegistry[tuple[str, str]], frozen=True):
    """The current one's id and private PEM."""

    holds_work: ClassVar[bool] = True


class RotateSigningKey(Write[None], frozen=True):
    pass


class KeyIssued(Value, frozen=True):
    key: str
    id: str
    name: str
    role: Role
    created_at: str


class IssueKey(Write[KeyIssued], frozen=True):
    name: str
    role: Role


class RevokeKey(Write[None], frozen=True):
    id: str  # or the name of a key that is in force


class ReadConfig(ToRegistry[dict[str, Any]], frozen=True):
    """The whole document, without hashes."""

    scope: str
    scope_id: str


class PatchConfig(Write[None], frozen=True):
    scope: str
    scope_id: str
    data: dict[str, Any]
    meta: dict[str, str] | None = None


# The verifier.


class PrimeToken(Command[None], frozen=True):
    """From the registry, so that a token it has just issued never costs a hash."""

    service: ClassVar[str] = "verifier"
    credential_hash: str
    token_sha256: str  # hex


class ReadLastUses(Command[dict[str, int]], frozen=True):
    """When each token last attested something, by fingerprint."""

    service: ClassVar[str] = "verifier"


class MarkerSent(Event, frozen=True):
    """Joins the heartbeats on their way. Silence is measured in markers that came through."""


class Proof(Value, frozen=True, array_like=True):
    """What a packet's token showed. What follows from it depends on the mode."""

    credential: str = ""  # fingerprint of the hash that the token matched
    offered: bool = False  # the packet had a token
    enveloped: bool = False  # the matching token was BusPacket.auth_token


class Beat(Value, frozen=True, array_like=True):
    worker_id: str
    at_ms: int
    proof: Proof
    pool: str
    active_jobs: int = 0
    max_parallel_jobs: int = 1
    cpu_load: float = 0.0
    memory_load: float = 0.0
    gpu_utilization: float = 0.0
    region: str = ""
    type: str = ""
    capabilities: tuple[str, ...] = ()
    labels: dict[str, str] = {}


class Hello(Value, frozen=True, array_like=True):
    """A handshake."""

    worker_id: str
    at_ms: int
    proof: Proof
    ready_topics: tuple[str, ...] = ()
    capabilities: dict[str, bool] = {}


class WorkersSeen(Event, frozen=True):
    beats: list[Beat] = []
    marker: bool = False
    reports: list[tuple[str, bool, int]] = []  # worker, whether attested, how many


# The projector.


class ToProjector(Command[R], frozen=True):
    service: ClassVar[str] = "projector"


class StoreHandshakes(ToProjector[None], frozen=True):
    holds_work: ClassVar[bool] = True
    hellos: list[Hello]


class HandshakesStored(Event, frozen=True):
    hellos: list[Hello]


class ListWorkers(ToProjector[list[WorkerSnapshot]], frozen=True):
    """By id. Refused workers are no part of the fleet, and are listed on their own."""

    worker_id: str = ""
    refused: bool = False


# The validator.


class ToValidator(Command[R], frozen=True):
    service: ClassVar[str] = "validator"


class Submission(Value, frozen=True):
    request: bytes  # a JobRequest
    trace_id: str
    actor: str
    wrapped: bool = False  # the gateway built a Cordum wrapper; its `context` is the input
    retry_of: str = ""  # the dead letter that this job replaces, if it is admitted
    sealed: str = ""  # with retry_of: the key of the payload that was judged the first time
    payload: bytes = b""  # in place of a pointer


class Receipt(Value, frozen=True):
    job_id: str  # after a repeated idempotency key, the first job's
    trace_id: str
    state: str
    refusal: Refusal | None = None
    warnings: tuple[Refusal, ...] = ()


class SubmitJobs(ToValidator[list[Receipt]], frozen=True):
    """Answered once each job, or its refusal, is stored and in the evidence."""

    submissions: list[Submission]
    dry_run: bool = False  # only judge them; nothing is stored, counted or recorded


class OutputVerdict(Value, frozen=True):
    key: str = ""  # of the sealed copy
    digest: str = ""
    schema_digest: str = ""
    refusal: Refusal | None = None
    warning: Refusal | None = None


class JudgeOutputs(ToValidator[list[OutputVerdict]], frozen=True):
    holds_work: ClassVar[bool] = True
    jobs: list[tuple[str, str]]  # job id, topic


# The dispatcher.


class ToDispatcher(Command[R], frozen=True):
    service: ClassVar[str] = "dispatcher"


class Admission(Value, frozen=True):
    """The validator's decision on one job. The dispatcher stores these fields as they are."""

    id: str
    trace: str
    actor: str
    fingerprint: str  # of the request, to tell a repeat from another job with this id
    topic: str = ""
    request: str = ""  # the JobRequest as submitted, in base64
    priority: int = 0
    requires: tuple[str, ...] = ()
    deadline: int = 0  # Unix milliseconds
    idempotency: str = ""  # a digest of tenant and key
    original: str = ""  # the key that the submitter wrote
    input: str = ""  # the key of the sealed copy
    digest: str = ""
    schema_digest: str = ""
    wrapped: bool = False
    retry_of: str = ""
    answered: bool = False  # the submitter waits for a receipt
    refusal: Refusal | None = None
    warnings: tuple[Refusal, ...] = ()


class AdmitJobs(ToDispatcher[list[Receipt]], frozen=True):
    """Answered with a receipt for each admission that is `answered`."""

    holds_work: ClassVar[bool] = True
    admissions: list[Admission]


class Report(Value, frozen=True):
    """A result, progress or cancel, without its token."""

    kind: str  # "result", "progress", "cancel" (from a worker) or "withdraw" (from a publisher)
    id: str
    sender: str
    attempt: str = ""  # the attempt's trace id, as echoed
    attested: bool = False
    state: str = ""
    stored: bool = False  # the result points at res:<job id>
    code: str = ""
    message: str = ""
    percent: int = 0
    step: str = ""
    execution_ms: int = 0
    artifacts: tuple[str, ...] = ()
    fault: Refusal | None = None  # why this result cannot be a success
    verdict: OutputVerdict | None = None  # added by the dispatcher


class ApplyReports(ToDispatcher[None], frozen=True):
    holds_work: ClassVar[bool] = True
    reports: list[Report]


class Progress(msgspec.Struct, frozen=True):
    percent: int = 0
    message: str = ""
    step_id: str = ""


class JobView(msgspec.Struct, frozen=True):
    id: str
    state: str
    topic: str
    trace_id: str
    tenant: str
    priority: str
    attempts: int
    created_at: str
    updated_at: str
    context_ptr: str
    labels: dict[str, str]
    requires: tuple[str, ...]
    risk_tags: tuple[str, ...]
    capability: str | None = None
    pack_id: str | None = None
    idempotency_key: str | None = None
    parent_job_id: str | None = None
    retry_of: str | None = None
    worker_id: str | None = None
    result_ptr: str | None = None
    progress: Progress | None = None
    waiting: Refusal | None = None  # why it has no worker yet
    error_code: str | None = None
    error_message: str | None = None
    last_state: str | None = None
    violations: tuple[Violation, ...] = ()
    warnings: tuple[Refusal, ...] = ()


class ReadJob(ToDispatcher[JobView], frozen=True):
    id: str


class ListJobs(ToDispatcher[Listing[JobView]], frozen=True):
    limit: int = 50
    cursor: int | None = None
    state: str = ""
    topic: str = ""
    worker: str = ""


class Cancellation(Value, frozen=True):
    state: str
    changed: bool  # False if the job had ended already


class CancelJob(ToDispatcher[Cancellation], frozen=True):
    id: str
    actor: str
    reason: str = ""


class CountWaiting(ToDispatcher[dict[str, int]], frozen=True):
    """Jobs without a worker, by topic."""


class DeadLetter(msgspec.Struct, frozen=True):
    job_id: str
    topic: str
    status: str
    reason: str
    reason_code: str
    last_state: str
    attempts: int
    created_at: str


class ListDeadLetters(ToDispatcher[Listing[DeadLetter]], frozen=True):
    limit: int = 100
    cursor: int | None = None


class RetryDeadLetter(ToDispatcher[Receipt], frozen=True):
    """Submits the job again under a new id. If that is refused, the dead letter stays."""

    id: str
    actor: str


class DeleteDeadLetter(ToDispatcher[None], frozen=True):
    id: str
    actor: str


# The evidence collector.


class Found(Listing[dict[str, Any]], frozen=True):
    alert: str | None = None  # why records since then may be missing


class SearchEvidence(Command[Found], frozen=True):
    """Each item is a record plus its `index` in the log. Includes all that was acknowledged."""

    service: ClassVar[str] = "evidence"
    job: str = ""
    worker: str = ""
    topic: str = ""
    actor: str = ""
    operation: str = ""
    kind: str = ""  # one kind, or a family such as "job"
    since: str = ""  # RFC 3339
    until: str = ""
    limit: int = 100
    cursor: int | None = None
    after: int | None = None  # list forwards from this index instead
    incomplete: bool = False  # only intents without an outcome
