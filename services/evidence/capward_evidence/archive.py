"""The archive folder, which replicas share: numbered segments, and the last checkpoint signed."""

import fcntl
import itertools
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import msgspec

from capward.mesh.base import formats
from capward.mesh.log import checkpoints, export_files
from capward.mesh.log.checkpoints import BrokenLogError, Checkpoint, CheckpointSigner
from capward.mesh.transport.streams import StreamState
from capward_evidence.index import Batch, Extent, Index, Position
from capward_evidence.tree import Tree

# Of `segment.json`, applied each time that it is read. A segment is never written again.
MIGRATIONS: Final[tuple[formats.JsonMigration, ...]] = ()
MANIFEST: Final = "segment.json"
SEGMENT_RECORDS: Final = 250_000
LOAD_RECORDS: Final = 30_000  # in one SQLite transaction


class Segment(msgspec.Struct, frozen=True):
    format: int
    start: Extent
    end: Extent
    recovery: bool  # the log goes on after `end.sequence` in a stream that was replaced
    excused: int  # up to this sequence, that stream was known to be damaged
    batches: list[tuple[str, int]]


class Archive:
    """Its calls block. They raise OSError, and BrokenLogError where the files do not fit."""

    def __init__(self, path: Path, signer: CheckpointSigner) -> None:
        self.path = path.absolute()
        self._signer = signer

    @contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.path / f".{name}.lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def last_note(self) -> str:
        try:
            return (self.path / export_files.CHECKPOINT).read_text("utf-8", "replace")
        except FileNotFoundError:
            return ""

    def last_signed(self) -> Checkpoint | None:
        note = self.last_note()
        try:
            return checkpoints.unchecked(note) if note else None
        except BrokenLogError:
            raise BrokenLogError(
                f"{self.path / export_files.CHECKPOINT} is damaged. "
                "Replace it with the newest checkpoint that you have"
            ) from None

    def sign(self, tree: Tree, size: int, newest: int) -> str | None:
        """A checkpoint of the first `size` records, in a tree that has `newest`.

        None if the tree is too short to be compared with what has been signed before.
        """
        with self._lock("sign"):
            last = self.last_signed()
            if last and last.size > newest:
                return None
            if last:
                check_root(tree, last)
            note = self._signer.sign(size, tree.frontier(size).root())
            if not last or last.size < size:
                export_files.write(self.path / export_files.CHECKPOINT, [note.encode()])
            return note

    def _folder(self, number: int) -> Path:
        return self.path / f"{number:08d}"

    def write(self, index: Path, position: Position, resume: StreamState | None = None) -> bool:
        """Add the next segment, and read it back. False if this index must catch up first.

        With `resume`, the segment takes every unarchived batch, and that stream continues the log.
        """
        start, read, folder = position.archived, position.read, self._folder(position.segments + 1)
        with self._lock("write"), Tree.open(index) as tree:
            if folder.exists():
                return False
            batches, size = [], start.size
            for batch in tree.batches(start.batches, read.batches):
                batches.append(batch)
                size += batch[1]
                if resume is None and size - start.size >= SEGMENT_RECORDS:
                    break
            sequence, excused = start.sequence + len(batches), position.excused
            if resume is not None:
                sequence, excused = max(0, resume.first_seq - 1), resume.last_seq
            end = Extent(size, start.batches + len(batches), sequence)
            if not (note := self.sign(tree, size, read.size)):
                return False
            version = formats.current(MIGRATIONS)
            segment = Segment(version, start, end, resume is not None, excused, batches)
            draft = self.path / ".draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            lines = (leaf + b"\n" for leaf in tree.leaves(start.size, size))
            export_files.write(draft / export_files.RECORDS, lines)
            export_files.write(draft / export_files.CHECKPOINT, [note.encode()])
            export_files.write(draft / export_files.KEY, [self._signer.key.encode()])
            export_files.write(draft / MANIFEST, [msgspec.json.encode(segment)])
            signed = checkpoints.checked(note, self._signer.key)
            export_files.verify([draft / export_files.RECORDS], [signed], tree.frontier(start.size))
            export_files.move(draft, folder)
        return True

    def follow(self, index: Index) -> None:
        """Bring the index up to the end of the archive, whoever wrote that."""
        while (folder := self._folder(index.position.segments + 1)).exists():
            try:
                self._apply(folder, index)
            except (BrokenLogError, FileNotFoundError, msgspec.DecodeError, UnicodeError) as error:
                raise BrokenLogError(f"{folder} does not fit {index.path}: {error}") from None

    def _apply(self, folder: Path, index: Index) -> None:
        manifest = formats.migrate_json(folder, (folder / MANIFEST).read_bytes(), MIGRATIONS)
        segment = msgspec.convert(manifest, Segment)
        note = (folder / export_files.CHECKPOINT).read_text("utf-8")
        signed = checkpoints.checked(note, (folder / export_files.KEY).read_text("utf-8"))
        start, end, known = segment.start, segment.end, index.position.read.batches
        size = start.size + sum(count for _, count in segment.batches)
        adds_up = size == signed.size and start.batches + len(segment.batches) == end.batches
        if start != index.position.archived or not adds_up:
            raise BrokenLogError("it does not follow the segment before it")
        if known < end.batches:
            records = folder / export_files.RECORDS
            export_files.verify([records], [signed], index.tree.frontier(start.size))
            load(index, itertools.islice(_batches(segment, records), known - start.batches, None))
        read = index.position.read
        if read.size < signed.size or (segment.recovery and read.batches != end.batches):
            raise BrokenLogError("the index has read another stream. Delete it to have it rebuilt")
        check_root(index.tree, signed)
        segments, refused = index.position.segments + 1, index.position.refused
        read = end if segment.recovery else read
        index.move_to(Position(read, end, segments, segment.excused, refused))


def check_root(tree: Tree, signed: Checkpoint) -> None:
    if tree.frontier(signed.size).root() != signed.root:
        raise BrokenLogError(f"the first {signed.size} records differ from those that were signed")


def _batches(segment: Segment, records: Path) -> Iterator[Batch]:
    leaves = itertools.chain.from_iterable(export_files.leaves(records))
    return (Batch(name, list(itertools.islice(leaves, size))) for name, size in segment.batches)


def load(index: Index, batches: Iterable[Batch]) -> None:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += len(batch.leaves)
        if size >= LOAD_RECORDS:
            index.add(group)
            group, size = [], 0
    index.add(group)
