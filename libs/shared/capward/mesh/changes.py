"""Commands that change much at once or preview a change, with the types of their answers.

They are packs, imports, declarations, schema changes, the rollout and explanations.
"""

from typing import Any, ClassVar

import msgspec

from capward.errors import Refusal, Violation
from capward.mesh.commands import (
    Command,
    SchemaBundle,
    ToDispatcher,
    ToProjector,
    ToRegistry,
    ToValidator,
    Value,
    Write,
)
from capward.mesh.records import Flags
from capward.mesh.workers import WorkerSnapshot

# Packs.


class PackTopic(Value, frozen=True):
    name: str
    input_schema_id: str | None = None
    output_schema_id: str | None = None
    requires: tuple[str, ...] = ()
    risk_tags: tuple[str, ...] = ()
    stopped: str = ""  # why the pack's policy would stop its jobs


class Binding(msgspec.Struct, frozen=True):
    topic: str
    side: str  # input or output
    schema_id: str
    workflow: str = ""  # whose step makes it


class Pack(msgspec.Struct, frozen=True):
    id: str
    version: str
    namespaces: tuple[str, ...]
    manifest: dict[str, Any]
    topics: list[PackTopic]
    schemas: dict[str, Any]
    workflows: dict[str, str]  # their digests
    overlays: list[dict[str, Any]]  # as a pack's record has them, with wildcards expanded
    offers: list[Binding]
    not_run: list[str]


class InstallPack(Write[dict[str, Any]], frozen=True):
    """Answered with the pack's record, and `worker_credential`."""

    pack: Pack
    upgrade: bool = False
    inactive: bool = False
    without_policy: bool = False
    bind_workflow_schemas: bool = False
    dry_run: bool = False


class UninstallPack(Write[dict[str, Any]], frozen=True):
    id: str
    purge: bool = False


# Imports and declarations.


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a change does to one thing."""

    action: str
    type: str
    name: str
    id: str = ""  # of the resource, in a declaration
    note: str = ""


class ImportCordum(Write[list[Step]], frozen=True):
    documents: dict[str, dict[str, Any]]  # by Redis key
    schemas: dict[str, Any]
    without_policy: bool = False
    dry_run: bool = False


class ImportPools(Write[list[Step]], frozen=True):
    pools: dict[str, Any]
    add_missing: bool = False
    dry_run: bool = False


class ApplyDeclaration(Write[list[Step]], frozen=True):
    declaration: Any
    dry_run: bool = False


class ExportDeclaration(ToRegistry[dict[str, Any]], frozen=True):
    owner: str


# Schema changes.


class Incompatibility(msgspec.Struct, frozen=True):
    schema_id: str
    kind: str
    location: str  # a JSON Pointer into the schema
    message: str


class SchemaPreview(msgspec.Struct, frozen=True):
    changes: list[Incompatibility]
    bindings: list[Binding]  # those that the replacements reach
    bundles: dict[str, SchemaBundle]  # for each bound schema, as it would be


class PreviewSchemas(ToRegistry[SchemaPreview], frozen=True):
    schemas: dict[str, Any]


class SchemaVersion(msgspec.Struct, frozen=True):
    digest: str
    created_at: int  # Unix seconds
    schema: Any


class ReadSchemaVersions(ToRegistry[list[SchemaVersion]], frozen=True):
    """Newest first. They outlive the schema."""

    id: str


class Sample(Value, frozen=True):
    job_id: str
    input: str
    output: str = ""
    wrapped: bool = False


class ListSamples(ToDispatcher[list[Sample]], frozen=True):
    """The topic's latest admitted jobs."""

    topic: str


class Trial(msgspec.Struct, frozen=True):
    tried: int
    failures: dict[str, tuple[Violation, ...]]  # by job id


class TrySchema(ToValidator[Trial], frozen=True):
    binding: Binding
    bundle: SchemaBundle
    samples: list[Sample]


# The rollout.


class WorkerPreview(msgspec.Struct, frozen=True):
    now: WorkerSnapshot
    then: WorkerSnapshot
    heartbeats: int
    bare_reports: int  # results, progress and cancels without its token
    heartbeat_token_only: bool
    shook_hands: bool  # whether or not the handshake counts


class PreviewWorkers(ToProjector[list[WorkerPreview]], frozen=True):
    flags: Flags


class Tally(msgspec.Struct, frozen=True):
    kind: str
    code: str
    topic: str
    schema: str  # the digest that judged them
    count: int
    last_seen: str
    job: str  # the latest
    actor: str


class TallyFaults(Command[list[Tally]], frozen=True):
    """Jobs with a schema fault or an unknown topic, from the evidence."""

    service: ClassVar[str] = "evidence"
    since: str


class Finding(msgspec.Struct, frozen=True):
    kind: str
    subject: str  # a worker id or a topic
    breaks: bool
    message: str
    fix: str
    count: int = 0  # packets or jobs
    last_seen: str | None = None


class Rollout(msgspec.Struct, frozen=True):
    phase: int
    target: int
    flags: Flags  # in force
    safe: bool  # no finding breaks
    findings: list[Finding]


class Target(Value, frozen=True):
    phase: int | None = None
    grandfather: bool = False
    readiness: bool = True
    window_seconds: int = 86400


class CheckRollout(ToRegistry[Rollout], frozen=True):
    target: Target


class AdvanceRollout(Write[Rollout], frozen=True):
    """Changes nothing, and answers with the old phase, if that is not safe and not forced."""

    target: Target
    force: bool = False


class ReverseRollout(Write[Rollout], frozen=True):
    phase: int | None = None


# Explanations.


class Reasons(msgspec.Struct, frozen=True):
    name: str
    reasons: list[Refusal]  # empty if nothing is in the way


class Explanation(msgspec.Struct, frozen=True):
    """`workers` are given for a job or topic, `topics` for a worker; the nearest misses first."""

    name: str
    summary: str
    reasons: list[Refusal]
    workers: list[Reasons] = []
    topics: list[Reasons] = []
    left_out: int = 0


class Explain(ToDispatcher[Explanation], frozen=True):
    kind: str  # job, worker or topic
    name: str
