"""Searching the index for records, and counting the faults that they tell of."""

from typing import Any, Final

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.api.commands import Listing
from capward.mesh.api.evidence import SearchEvidence, Tally
from capward.mesh.base.times import parse_rfc3339, rfc3339
from capward.mesh.protocol.names import quoted
from capward.mesh.transport.evidence import Kind
from capward_evidence.indexed_fields import HIDDEN, OF_JOBS
from capward_evidence.tree import Tree

# Records of these families name no job, so the SQL index `by_job` finds them under "".
_WITHOUT_A_JOB: Final = ("registry", "worker", "refusals", "pod", "log", "node", "placement")
_TALLY: Final = """
SELECT kind, iif(json_extract(leaf, '$.code') = ?, ?, ?),
    coalesce(json_extract(leaf, '$.topic'), ''),
    coalesce(json_extract(leaf, '$.detail.schema'), ''), count(*), max(fault), job,
    coalesce(json_extract(leaf, '$.actor'), 'worker:' || json_extract(leaf, '$.worker'), '')
FROM (SELECT kind, job, fault, CAST(leaf AS TEXT) AS leaf FROM records WHERE fault >= ?)
GROUP BY 1, 2, 3, 4 ORDER BY 5 DESC LIMIT 10000
"""
# Two dispatchers may store an attempt's end before its intent.
_UNANSWERED: Final = f"""
idx IN (SELECT idx FROM intents) AND (job = '' OR NOT EXISTS (
    SELECT 1 FROM records AS other WHERE other.job = records.job
    AND (+other.tenant = records.tenant OR records.tenant IS NULL)
    AND CASE WHEN other.kind IN ('{Kind.JOB_OUTCOME}', '{Kind.JOB_ATTEMPT_ENDED}')
    THEN json_extract(CAST(other.leaf AS TEXT), '$.operation')
        = json_extract(CAST(records.leaf AS TEXT), '$.operation') END
)) = ?
"""


def tally(tree: Tree, since: str) -> list[Tally]:
    codes = (Code.UNKNOWN_TOPIC, Code.UNKNOWN_TOPIC, Code.SCHEMA_VALIDATION_FAILED)
    return [Tally(*row) for row in tree.db.execute(_TALLY, [*codes, since])]


def search(tree: Tree, query: SearchEvidence) -> Listing[dict[str, Any]]:
    tree.db.execute("BEGIN")  # so that no tenant's name is freed between the two statements
    where, values = _conditions(tree, query)
    order = "DESC" if query.after is None else "ASC"
    statement = f"SELECT idx, leaf FROM records WHERE {where} ORDER BY idx {order} LIMIT ?"
    rows = tree.db.execute(statement, [*values, query.limit + 1]).fetchall()
    items = [{"index": idx} | msgspec.json.decode(leaf) for idx, leaf in rows[: query.limit]]
    more = len(rows) > query.limit and query.after is None
    return Listing(items, items[-1]["index"] if more else None)


def _member(name: str) -> str:
    return f"CASE WHEN kind != '' THEN json_extract(CAST(leaf AS TEXT), '$.{name}') END"


def _of_tenant(tree: Tree, query: SearchEvidence) -> dict[str, Any]:
    # With the plus sign SQLite uses the job's index, which leaves fewer records.
    found: dict[str, Any] = {"+tenant = ?" if query.job else "tenant = ?": query.tenant}
    if query.whole_history:
        return found
    found[f"substr(kind, 1, 4) IN {OF_JOBS} = ?"] = True
    last_freed = "SELECT idx, time FROM freed_tenants WHERE tenant = ?"
    # The time hides a record of the earlier tenant that was appended late.
    if freed := tree.db.execute(last_freed, [query.tenant]).fetchone():
        found |= {"? < idx": freed[0], f"? < {_member('time')}": freed[1]}
    return found


def _conditions(tree: Tree, query: SearchEvidence) -> tuple[str, list[Any]]:
    found: dict[str, Any] = {"kind != ?": HIDDEN}
    if query.tenant:
        found |= _of_tenant(tree, query)
    if query.job or query.kind.partition(".")[0] in _WITHOUT_A_JOB:
        found["job = ?"] = query.job
    if query.kind:
        found["instr(kind || '.', ?) = 1"] = f"{query.kind}."
    for name in ("worker", "topic", "actor", "operation"):
        if value := getattr(query, name):
            found[f"{_member(name)} = ?"] = value
    for comparison, moment in ((">=", query.since), ("<=", query.until)):
        if moment:
            found[f"{_member('time')} {comparison} ?"] = _time(moment)
    if query.cursor is not None:
        found["idx < ?"] = query.cursor
    if query.after is not None:
        found["idx > ?"] = query.after
    if query.incomplete:
        found[_UNANSWERED] = True
    return " AND ".join(found), list(found.values())


def _time(text: str) -> str:
    try:
        return rfc3339(parse_rfc3339(text))
    except (ValueError, OverflowError):
        raise RefusedError(
            Code.INVALID_REQUEST, f"{quoted(text)} is not a time such as 2026-05-03T14:00:00Z"
        ) from None
