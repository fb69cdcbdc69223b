"""Searching the evidence."""

from typing import Any

import msgspec

from capward.mesh.commands import SearchEvidence
from capward_gateway.access import VIEWERS
from capward_gateway.parsing import Cursor, Filter, Limit
from capward_gateway.routing import Call, Routes

routes = Routes()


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


class EvidenceList(msgspec.Struct, frozen=True):
    """Each item has `index`, `v`, `time` and `kind`, and those that apply of `job`, `topic`,
    `worker`, `actor`, `operation`, `code` and `detail`."""

    items: list[dict[str, Any]]
    next_cursor: str | None


@routes.add("GET", "/evidence", VIEWERS)
async def search_evidence(call: Call, query: EvidenceQuery) -> EvidenceList:
    """List the records that match every filter, newest first.

    `kind` is one kind, or a family such as `job`. `since` and `until` are RFC 3339 times.
    """
    page = await call.ask(SearchEvidence(**msgspec.structs.asdict(query)))
    return EvidenceList(page.items, None if page.next_cursor is None else str(page.next_cursor))
