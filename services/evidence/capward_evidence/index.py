"""The SQLite index of the log: every record in order, and how far the stream has been read.

It holds nothing that the stream does not. A batch that reached the stream twice keeps its
place in the order, and is hidden from searches.
"""

import fcntl
import itertools
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Final

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.changes import Tally
from capward.mesh.commands import Listing, SearchEvidence
from capward.mesh.names import quoted
from capward.mesh.settings import SetupError
from capward.mesh.times import parse_rfc3339, rfc3339

FORMAT_VERSION: Final = 1
_SCHEMA: Final = f"""
BEGIN;
CREATE TABLE records (
    idx INTEGER PRIMARY KEY, kind TEXT NOT NULL, job TEXT NOT NULL, fault TEXT, leaf BLOB NOT NULL
);
CREATE INDEX by_job ON records (job);
CREATE INDEX faults ON records (fault) WHERE fault IS NOT NULL;
CREATE TABLE batches (id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE position (sequence INTEGER NOT NULL, batch TEXT NOT NULL);
INSERT INTO position VALUES (0, '');
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_HIDDEN: Final = ""  # the kind of a repeat, and of bytes that are no record
_WITHOUT_A_JOB: Final = ("registry", "worker", "refusals")  # families that `by_job` finds at once


class Batch(msgspec.Struct, frozen=True):
    sequence: int
    id: str
    leaves: Sequence[bytes]


class _Detail(msgspec.Struct, gc=False):
    warnings: tuple[str, ...] = ()


class _Keys(msgspec.Struct, gc=False):
    kind: str
    time: str = ""
    job: str = ""
    code: str = ""
    detail: _Detail | None = None


_KEYS: Final = msgspec.json.Decoder(_Keys)
_FAULTS: Final = (Code.SCHEMA_VALIDATION_FAILED, Code.UNKNOWN_TOPIC)
_NO_KEYS: Final = (_HIDDEN, "", None)
_TALLY: Final = """
SELECT kind, iif(json_extract(leaf, '$.code') = ?, ?, ?),
    coalesce(json_extract(leaf, '$.topic'), ''),
    coalesce(json_extract(leaf, '$.detail.schema'), ''), count(*), max(fault), job,
    coalesce(json_extract(leaf, '$.actor'), 'worker:' || json_extract(leaf, '$.worker'), '')
FROM (SELECT kind, job, fault, CAST(leaf AS TEXT) AS leaf FROM records WHERE fault >= ?)
GROUP BY 1, 2, 3, 4 ORDER BY 5 DESC LIMIT 10000
"""


def _keys(leaf: bytes) -> tuple[str, str, str | None]:
    """Its kind, its job, and its time if it tells of a fault that a rollout should know of."""
    try:
        keys = _KEYS.decode(leaf)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return _NO_KEYS
    warned = keys.detail and Code.SCHEMA_VALIDATION_FAILED in keys.detail.warnings
    return keys.kind, keys.job, keys.time if warned or keys.code in _FAULTS else None


def _free_slot(directory: Path) -> Path:
    """Replicas share a folder. Each locks one index for as long as it lives."""
    for slot in itertools.count():
        descriptor = os.open(directory / f"index-{slot}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(descriptor)
    return directory / f"index-{slot}.sqlite"


class Index:
    """`add` is for one thread at a time; `search` for any."""

    def __init__(self, directory: Path) -> None:
        self._path = directory
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._path = _free_slot(directory)
            self._db = sqlite3.connect(self._path, check_same_thread=False)
            self._open()
        except (OSError, sqlite3.Error) as error:
            raise SetupError(
                f"{self._path} cannot be used: {error}. A damaged index may be deleted; "
                "it is rebuilt from the stream."
            ) from None

    def _open(self) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version not in (0, FORMAT_VERSION):
            raise SetupError(
                f"{self._path} has format {version}; this release reads {FORMAT_VERSION}. "
                "Run the release that wrote it, or a later one."
            )
        for setting in ("journal_mode = WAL", "synchronous = FULL", "cache_size = -32768"):
            self._db.execute(f"PRAGMA {setting}")
        if not version:
            self._db.executescript(_SCHEMA)
        self.sequence: int
        self.batch: str
        self.sequence, self.batch = self._db.execute("SELECT * FROM position").fetchone()
        (self.size,) = self._db.execute("SELECT coalesce(max(idx) + 1, 0) FROM records").fetchone()

    def close(self) -> None:
        self._db.close()

    def add(self, batches: list[Batch]) -> None:
        """On disk on return."""
        rows: list[tuple[int, str, str, str | None, bytes]] = []
        last = batches[-1]
        with self._db as db:
            for batch in batches:
                fresh = db.execute("INSERT OR IGNORE INTO batches VALUES (?)", [batch.id]).rowcount
                rows += [
                    (index, *(_keys(leaf) if fresh else _NO_KEYS), leaf)
                    for index, leaf in enumerate(batch.leaves, self.size + len(rows))
                ]
            db.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?)", rows)
            db.execute("UPDATE position SET sequence = ?, batch = ?", [last.sequence, last.id])
        self.size += len(rows)
        self.sequence, self.batch = last.sequence, last.id

    def tally(self, since: str) -> list[Tally]:
        codes = (Code.UNKNOWN_TOPIC, Code.UNKNOWN_TOPIC, Code.SCHEMA_VALIDATION_FAILED)
        with closing(sqlite3.connect(self._path)) as db:
            return [Tally(*row) for row in db.execute(_TALLY, [*codes, since])]

    def search(self, query: SearchEvidence) -> Listing[dict[str, Any]]:
        where, values = _conditions(query)
        with closing(sqlite3.connect(self._path)) as db:
            rows = db.execute(
                f"SELECT idx, leaf FROM records WHERE {where} ORDER BY idx DESC LIMIT ?",
                [*values, query.limit + 1],
            ).fetchall()
        items = [{"index": idx} | msgspec.json.decode(leaf) for idx, leaf in rows[: query.limit]]
        return Listing(items, items[-1]["index"] if len(rows) > query.limit else None)


def _conditions(query: SearchEvidence) -> tuple[str, list[Any]]:
    def member(name: str) -> str:
        return f"CASE WHEN kind != '' THEN json_extract(CAST(leaf AS TEXT), '$.{name}') END"

    found: dict[str, Any] = {"kind != ?": _HIDDEN}
    if query.job or query.kind.partition(".")[0] in _WITHOUT_A_JOB:
        found["job = ?"] = query.job
    if query.kind:
        found["instr(kind || '.', ?) = 1"] = f"{query.kind}."
    for name in ("worker", "topic", "actor", "operation"):
        if value := getattr(query, name):
            found[f"{member(name)} = ?"] = value
    for comparison, moment in ((">=", query.since), ("<=", query.until)):
        if moment:
            found[f"{member('time')} {comparison} ?"] = _time(moment)
    if query.cursor is not None:
        found["idx < ?"] = query.cursor
    return " AND ".join(found), list(found.values())


def _time(text: str) -> str:
    try:
        return rfc3339(parse_rfc3339(text))
    except (ValueError, OverflowError):
        raise RefusedError(
            Code.INVALID_REQUEST, f"{quoted(text)} is not a time such as 2026-05-03T14:00:00Z"
        ) from None
