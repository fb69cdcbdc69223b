"""The host's record of what it owns: one file, a snapshot followed by a journal.

    capward-host store 1 open|shut LENGTH
    CHECKSUM {the snapshot}
    CHECKSUM {a change}

Each checksum covers the one before it. The first LENGTH bytes are known to be on disk, so any
fault in them is damage. Only an open store may go on beyond them, and only there is a broken line
a write that a crash cut short. No step was begun that relied on such a line.
"""

import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from capward_host.faults import Code, refusal
from capward_host.tree import write_all

Records = list[dict[str, Any]]  # the snapshot, then the changes

# Migration N, counted from 1, takes format N to N + 1. They are applied in memory as the store is
# read. The next write replaces the file in one step, in the current format.
MIGRATIONS: Final[tuple[Callable[[Records], Records], ...]] = ()
LOCK_SECONDS: Final = 10.0
NAME: Final = "store"
DRAFT: Final = "store.new"
MARK: Final = "in-use"  # tells a store that was lost from one that was never made

_HEADER: Final = re.compile(rb"capward-host store (\d{1,9}) (open|shut) (\d{12})\n")


class Entry(NamedTuple):
    """Something that the host made, started or enabled."""

    place: str  # a unit, or a path under the root that passes through no link
    id: str
    type: str
    started: bool = False
    enabled: bool = False


class Intent(NamedTuple):
    """The step in progress. `atomic_changes` reads from the disk whether it happened."""

    phase: str
    entry: Entry
    scratch: str  # a place beside the entry's
    owes: list[str]
    inode: int = 0


@dataclass
class State:
    root: str = ""
    applied: dict[str, Any] | None = None  # the last declaration that was applied to its end
    attempt: dict[str, Any] | None = None  # the last that was begun, with its outcome
    entries: dict[str, Entry] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)  # places; removal goes backwards
    owed: list[str] = field(default_factory=list)  # units to restart, and perhaps a reload
    intent: Intent | None = None

    def change(self, change: dict[str, Any]) -> None:
        """Apply one line of the journal. `owe` adds restarts that are due; `paid` removes one."""
        if "put" in change:
            entry = Entry(*change["put"])
            self.entries[entry.place] = entry
        if "drop" in change:
            self.entries.pop(change["drop"], None)
        if "owe" in change:
            self.owed = sorted({*self.owed, *change["owe"]})
        if "paid" in change:
            self.owed = [each for each in self.owed if each != change["paid"]]
        if "intent" in change:
            self.intent = _intent(change["intent"])

    def snapshot(self) -> dict[str, Any]:
        return vars(self) | {"entries": list(self.entries.values())}


def _intent(fields: Any) -> Intent | None:
    return Intent(fields[0], Entry(*fields[1]), *fields[2:]) if fields else None


def _header(word: bytes, length: int) -> bytes:
    return b"capward-host store %d %s %012d\n" % (len(MIGRATIONS) + 1, word, length)


def _checksum(before: bytes, text: bytes) -> bytes:
    return hashlib.sha256(before + text).hexdigest()[:32].encode()


def _decode(path: str, data: bytes) -> tuple[State, bool]:
    """The state, and whether it was shut. Raises ValueError."""
    if not (header := _HEADER.match(data)):
        raise ValueError("its first line is wrong")
    found, current = int(header[1]), len(MIGRATIONS) + 1
    if not 1 <= found <= current:
        raise refusal(
            Code.STORE_DAMAGED,
            f"{path} has format {found}; this release reads {current}. "
            "Run the release that wrote it, or a later one.",
        )
    shut, length = header[2] == b"shut", int(header[3])
    records, checksum, sound = [], b"", header.end()
    for line in data[sound:].split(b"\n")[:-1]:
        given, _, text = line.partition(b" ")
        if given != (checksum := _checksum(checksum, text)):
            break
        records.append(json.loads(text))
        sound += len(line) + 1
    if not records or sound < length or (shut and len(data) != length):
        raise ValueError(f"it is cut short or altered after byte {sound}")
    for migration in MIGRATIONS[found - 1 :]:
        records = migration(records)
    state = State(**records[0])
    state.entries = {fields[0]: Entry(*fields) for fields in records[0]["entries"]}
    state.intent = _intent(records[0]["intent"])
    for change in records[1:]:
        state.change(change)
    return state, shut


class Store:
    """Reads the store, and keeps changes in memory. That is all a plan needs."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        path = os.path.join(folder, NAME)
        marked = os.path.lexists(os.path.join(folder, MARK))
        try:
            with open(path, "rb") as file:
                self.state, self.shut = _decode(path, file.read())
        except (FileNotFoundError, IsADirectoryError, ValueError, TypeError, LookupError) as error:
            missing = isinstance(error, FileNotFoundError)
            if marked or not missing or os.path.lexists(path):
                cause = "it is missing" if missing else error
                message = f"{path} cannot be used: {cause}. Put back a copy of it."
                raise refusal(Code.STORE_DAMAGED, message) from None
            self.state, self.shut = State(), False
        except OSError as error:
            raise refusal(Code.UNREADABLE, f"{path} cannot be read: {error.strerror}") from None

    def record(self, *, sync: bool = True, **change: Any) -> None:
        self.state.change(change)

    def close(self) -> None:
        """Store the state as it now is."""


class DurableStore(Store):
    """Writes nothing until something changes. Use it under the exclusive lock."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        if self.state.intent:  # its writer may have died before the sync, and we will act on it
            _sync(os.path.join(folder, NAME))
        self._as_read = self.state.snapshot()
        self._file: int | None = None
        self._length = 0
        self._checksum = b""

    def record(self, *, sync: bool = True, **change: Any) -> None:
        """With `sync`, this change and all before it are on disk on return."""
        try:
            if self._file is None:
                self._file = self._rewrite(b"open")
            write_all(self._file, self._line(change))
            if sync:
                os.fsync(self._file)
                os.pwrite(self._file, _header(b"open", self._length), 0)
        except OSError as error:
            self._release()  # nothing may follow half a line
            raise self._named(error) from None
        self.state.change(change)

    def close(self) -> None:
        self._release()
        if not self.shut or self.state.snapshot() != self._as_read:
            try:
                os.close(self._rewrite(b"shut"))
            except OSError as error:
                raise self._named(error) from None

    def _named(self, error: OSError) -> OSError:
        return OSError(error.errno, f"the store in {self.folder}: {error.strerror}")

    def _release(self) -> None:
        if (file := self._file) is not None:
            self._file = None
            os.close(file)

    def _line(self, record: dict[str, Any]) -> bytes:
        text = json.dumps(record, separators=(",", ":")).encode()
        self._checksum = _checksum(self._checksum, text)
        line = b"%s %s\n" % (self._checksum, text)
        self._length += len(line)
        return line

    def _rewrite(self, word: bytes) -> int:
        self.shut, self._checksum, self._length = False, b"", len(_header(word, 0))
        line = self._line(self.state.snapshot())
        draft, mark = os.path.join(self.folder, DRAFT), os.path.join(self.folder, MARK)
        file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        try:
            write_all(file, _header(word, self._length) + line)
            os.fsync(file)
            os.rename(draft, os.path.join(self.folder, NAME))
            _sync(self.folder)
            if not os.path.lexists(mark):
                os.close(os.open(mark, os.O_WRONLY | os.O_CREAT, 0o600))
                _sync(self.folder)
        except OSError:
            os.close(file)
            with suppress(OSError):
                os.unlink(draft)
            raise
        return file


def _sync(path: str) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def make_folder(folder: str, mode: int = 0o700) -> None:
    """With its parents, and durably: a folder lost to a power cut would read as a new host."""
    if not os.path.lexists(folder):
        make_folder(os.path.dirname(folder), 0o755)
        with suppress(FileExistsError):
            os.mkdir(folder, mode)
        _sync(os.path.dirname(folder))


@contextmanager
def locked(folder: str, *, exclusive: bool, seconds: float) -> Iterator[bool]:
    """Yield whether the lock was had in time. The kernel frees it when its holder dies."""
    if not exclusive and not os.path.lexists(folder):
        yield True
        return
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline, had = time.monotonic() + seconds, False
        while not had:
            try:
                fcntl.flock(handle, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                had = True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    break
                time.sleep(0.02)
        yield had
    finally:
        os.close(handle)
