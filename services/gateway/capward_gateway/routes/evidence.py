"""The evidence: searches, checkpoints, proofs, receipts and the archive."""

from typing import Annotated, Any

import msgspec

from capward.mesh.api.evidence import (
    Archived,
    ArchiveLog,
    Consistency,
    EventReceipt,
    Inclusion,
    ProveConsistency,
    ProveInclusion,
    ReadCheckpoint,
    ReadLeaves,
    ReadLogKey,
    RecoverLog,
    SearchEvidence,
    StoreEvent,
)
from capward_gateway.access import ADMINS, RECORDERS, VIEWERS
from capward_gateway.parsing import Cursor, Filter, Limit
from capward_gateway.routing import LARGE_SECONDS, Call, Routes

routes = Routes()

Place = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


# Strict, because a misspelt filter that is ignored would look like an answer.
class EvidenceQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    job: Filter = ""
    worker: Filter = ""
    topic: Filter = ""
    actor: Filter = ""
    operation: Filter = ""
    kind: Filter = ""
    since: Filter = ""
    until: Filter = ""
    limit: Limit = 100
    cursor: Cursor | None = None
    after: Annotated[int, msgspec.Meta(ge=-1, le=2**62)] | None = None


class LeavesQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    start: Place
    end: Place


class InclusionQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    index: Place
    size: Place | None = None


class ConsistencyQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    old: Place
    size: Place | None = None


class RecoveryQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    new_log: bool = False


class NewEvent(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    event: dict[str, Any]


class EvidenceList(msgspec.Struct, frozen=True):
    """Each item has `index`, `v`, `time` and `kind`, and those that apply of `job`, `topic`,
    `worker`, `actor`, `operation`, `code` and `detail`. With an `alert`, the collector has
    stopped reading, and newer records are missing."""

    items: list[dict[str, Any]]
    next_cursor: str | None
    alert: str | None


@routes.add("GET", "/evidence", VIEWERS)
async def search_evidence(call: Call, query: EvidenceQuery) -> EvidenceList:
    """List the records that match every filter, newest first.

    `kind` is one kind, or a family such as `job`. `since` and `until` are RFC 3339 times.
    With `after`, the list runs forwards from that index, and has no cursor.
    """
    return await _search(call, query, incomplete=False)


@routes.add("GET", "/evidence/incomplete", (*VIEWERS, "recorder"))
async def list_incomplete(call: Call, query: EvidenceQuery) -> EvidenceList:
    """List the intents that have no outcome. A recorder sees only those about Pods."""
    if call.key.role == "recorder":
        query = msgspec.structs.replace(query, kind="pod")
    return await _search(call, query, incomplete=True)


async def _search(call: Call, query: EvidenceQuery, incomplete: bool) -> EvidenceList:
    page = await call.ask(SearchEvidence(**msgspec.structs.asdict(query), incomplete=incomplete))
    return EvidenceList(
        page.items, None if page.next_cursor is None else str(page.next_cursor), page.alert
    )


@routes.add("GET", "/evidence/checkpoint", VIEWERS)
async def get_checkpoint(call: Call) -> bytes:
    """Sign the log as it stands, as a C2SP note. During an alert, give the last one signed."""
    return (await call.ask(ReadCheckpoint())).encode()


@routes.add("GET", "/evidence/key", VIEWERS)
async def get_log_key(call: Call) -> bytes:
    """Give the key that checks checkpoints, as a signed note's verifier key."""
    return (await call.ask(ReadLogKey())).encode()


@routes.add("GET", "/evidence/leaves", VIEWERS, 404)
async def get_leaves(call: Call, query: LeavesQuery) -> bytes:
    """Give the leaves from `start`, one to a line. They stop before `end`, or after 2 MiB."""
    return await call.ask(ReadLeaves(query.start, query.end))


@routes.add("GET", "/evidence/proofs/inclusion", VIEWERS, 404)
async def prove_inclusion(call: Call, query: InclusionQuery) -> Inclusion:
    """Prove that a record is in the log of `size` records, by default the newest."""
    return await call.ask(ProveInclusion(query.index, query.size))


@routes.add("GET", "/evidence/proofs/consistency", VIEWERS, 404)
async def prove_consistency(call: Call, query: ConsistencyQuery) -> Consistency:
    """Prove that the log of `size` records, by default the newest, extends that of `old`."""
    return await call.ask(ProveConsistency(query.old, query.size))


@routes.add("POST", "/evidence/events", RECORDERS, 429, body_bytes=256 * 1024)
async def store_event(call: Call, body: NewEvent) -> EventReceipt:
    """Store a Pod reaper's event, and answer once it is on disk. A repeat shows once."""
    return await call.ask(StoreEvent(body.event, call.actor))


@routes.add("POST", "/evidence/archive", ADMINS)
async def archive_evidence(call: Call) -> Archived:
    """Move one segment from the stream to the archive. Repeat while `more` is true."""
    return await call.ask(ArchiveLog(), LARGE_SECONDS)


@routes.add("POST", "/evidence/recover", ADMINS, 409)
async def recover_evidence(call: Call, query: RecoveryQuery) -> Archived:
    """After an alert: archive all that the index holds, and go on with the stream as it is."""
    return await call.ask(RecoverLog(call.actor, query.new_log), LARGE_SECONDS)
