"""The SQLite index of the log: every record in order, its tree, and how far it has been read.

It holds nothing that the archive and the stream do not. A batch that reached the stream twice
keeps its place in the tree, and is hidden from searches.
"""

import fcntl
import itertools
import os
import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path
from typing import Any, Final

import msgspec

from capward.mesh.base import formats
from capward.mesh.base.errors import SetupError
from capward.mesh.transport.evidence import Kind
from capward_evidence import indexed_fields
from capward_evidence.indexed_fields import IndexedFields
from capward_evidence.tree import STORED_HEIGHT, Tree

# SQL scripts. Each runs in one transaction with the change of `user_version`.
MIGRATIONS: Final[tuple[str, ...]] = (
    # Tenants. No record named one before.
    """
    ALTER TABLE records ADD COLUMN tenant TEXT;
    CREATE INDEX by_tenant ON records (tenant) WHERE tenant IS NOT NULL;
    CREATE TABLE freed_tenants (tenant TEXT PRIMARY KEY, idx INTEGER NOT NULL, time TEXT NOT NULL)
    """,
)
# Format 1. A new index starts from this too, and is then migrated.
_SCHEMA: Final = """
CREATE TABLE records (
    idx INTEGER PRIMARY KEY, kind TEXT NOT NULL, job TEXT NOT NULL, fault TEXT, leaf BLOB NOT NULL
);
CREATE INDEX by_job ON records (job);
CREATE INDEX faults ON records (fault) WHERE fault IS NOT NULL;
CREATE TABLE intents (act TEXT PRIMARY KEY, idx INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE subtrees (
    height INTEGER, position INTEGER, hash BLOB NOT NULL, PRIMARY KEY (height, position)
) WITHOUT ROWID;
CREATE TABLE batches (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL, first INTEGER, size INTEGER, digest BLOB
);
CREATE INDEX by_id ON batches (id);
CREATE TABLE position (json BLOB NOT NULL);
INSERT INTO position VALUES ('{}');
"""


class Batch(msgspec.Struct, frozen=True):
    id: str
    leaves: Sequence[bytes]

    def digest(self) -> bytes:
        return sha256(b"\n".join([self.id.encode(), *self.leaves])).digest()[:16]


class Extent(msgspec.Struct, frozen=True):
    """A stretch of the log from its start."""

    size: int = 0  # in records
    batches: int = 0
    sequence: int = 0  # of the stream message with which it ends


class Position(msgspec.Struct, frozen=True):
    read: Extent = Extent()
    archived: Extent = Extent()
    segments: int = 0
    excused: int = 0  # the stream's last sequence at the last recovery
    refused: int = 0  # the `log.refused` records that were read


def _free_slot(directory: Path) -> tuple[Path, int]:
    """Replicas share a folder. Each locks one index for as long as it lives."""
    for slot in itertools.count():
        descriptor = os.open(directory / f"index-{slot}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(descriptor)
    return directory / f"index-{slot}.sqlite", descriptor


def _follow_intents(intents: dict[str, int | None], found: IndexedFields, index: int) -> None:
    """Note the index of an intent that the record opens, or None for one that it settles."""
    opens = found.kind in indexed_fields.INTENTS
    if opens or found.kind in indexed_fields.OUTCOMES:
        if found.job:  # its dispatch may be from before records named their tenant
            intents[f"job {found.job}"] = None
        intents[found.intent_key()] = index if opens else None


class Index:
    """For one thread at a time. Others read through `Tree.open(path)`."""

    def __init__(self, directory: Path) -> None:
        self.path = directory
        with ExitStack() as resources:
            try:
                directory.mkdir(parents=True, exist_ok=True)
                self.path, slot = _free_slot(directory)
                resources.callback(os.close, slot)
                self._db = sqlite3.connect(self.path, check_same_thread=False)
                resources.callback(self._db.close)
                self.position = self._open()
            except (OSError, sqlite3.Error) as error:
                raise SetupError(
                    f"{self.path} cannot be used: {error}. A damaged index may be deleted; "
                    "it is rebuilt from the archive and the stream."
                ) from None
            self._resources = resources.pop_all()
        self.tree = Tree(self._db)

    def _open(self) -> Position:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        steps = (
            formats.pending(self.path, version, MIGRATIONS) if version else (_SCHEMA, *MIGRATIONS)
        )
        for setting in ("journal_mode = WAL", "synchronous = FULL", "cache_size = -32768"):
            self._db.execute(f"PRAGMA {setting}")
        for number, script in enumerate(steps, version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")
        (stored,) = self._db.execute("SELECT json FROM position").fetchone()
        return msgspec.json.decode(stored, type=Position)

    def close(self) -> None:
        self._resources.close()

    def add(self, batches: Sequence[Batch]) -> None:
        """Append the batches that follow the last. They are on disk on return."""
        before = self.position.read
        rows: list[tuple[Any, ...]] = []
        intents: dict[str, int | None] = {}
        refused = self.position.refused
        with self._db as db:
            for number, batch in enumerate(batches, before.batches):
                first, fresh = before.size + len(rows), self.tree.first_of(batch.id) is None
                entry = [number, batch.id, first, len(batch.leaves), batch.digest()]
                db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?)", entry)
                for index, leaf in enumerate(batch.leaves, first):
                    found = indexed_fields.read(leaf) if fresh else indexed_fields.NO_FIELDS
                    tenant = found.tenant or None
                    rows.append((index, found.kind, found.job, found.fault(), tenant, leaf))
                    _follow_intents(intents, found, index)
                    refused += found.kind == Kind.LOG_REFUSED
                    if found.frees_tenant():
                        freed = [found.tenant, index, found.time]
                        db.execute("INSERT OR REPLACE INTO freed_tenants VALUES (?, ?, ?)", freed)
            columns = "idx, kind, job, fault, tenant, leaf"
            db.executemany(f"INSERT INTO records ({columns}) VALUES (?, ?, ?, ?, ?, ?)", rows)
            opened = [(key, index) for key, index in intents.items() if index is not None]
            db.executemany("INSERT OR REPLACE INTO intents VALUES (?, ?)", opened)
            closed = [(key,) for key, index in intents.items() if index is None]
            db.executemany("DELETE FROM intents WHERE act = ?", closed)
            filled = self.tree.frontier(before.size).extend(row[-1] for row in rows)
            for height, start, hashes in filled[STORED_HEIGHT:]:
                subtrees = [(height, *each) for each in enumerate(hashes, start)]
                db.executemany("INSERT INTO subtrees VALUES (?, ?, ?)", subtrees)
            count = len(batches)
            read = Extent(before.size + len(rows), before.batches + count, before.sequence + count)
            position = msgspec.structs.replace(self.position, read=read, refused=refused)
            self._store(position)
        self.position = position

    def move_to(self, position: Position) -> None:
        with self._db:
            self._store(position)
        self.position = position

    def _store(self, position: Position) -> None:
        self._db.execute("UPDATE position SET json = ?", [msgspec.json.encode(position)])
