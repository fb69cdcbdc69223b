"""The files under the root.

Links are read in one function, `resolve`, which turns a declared path into a place. Everything
else takes places, and walks to them by descriptor without following any link. So a link that
appears later can fail a step, but cannot send it elsewhere.
"""

import errno
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from posixpath import basename, dirname
from typing import Final, NamedTuple

from capward_host.declaration import DIRECTORY, FILE
from capward_host.faults import Code, StepError

LINK: Final = "symbolic link"
MAX_LINKS: Final = 40  # as in Linux

_KINDS: Final = {stat.S_IFREG: FILE, stat.S_IFDIR: DIRECTORY, stat.S_IFLNK: LINK}
_FOLDER: Final = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_ABSENT: Final = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class Access(NamedTuple):
    mode: int
    uid: int
    gid: int


class Found(NamedTuple):
    type: str
    inode: int
    access: Access
    same_content: bool = False


def write_all(file: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file, rest) :]


def _encoded(text: str) -> bytes:
    """Names are UTF-8, whatever the locale."""
    return text.encode("utf-8", "surrogateescape")


def _decoded(name: str | bytes) -> str:
    return os.fsencode(name).decode("utf-8", "surrogateescape")


def _name(place: str) -> bytes:
    return _encoded(place.rpartition("/")[2]) or b"."


def _set_access(file: int, access: Access) -> None:
    found = os.fstat(file)
    if (found.st_uid, found.st_gid) != (access.uid, access.gid):
        os.fchown(file, access.uid, access.gid)
    os.fchmod(file, access.mode)  # second, since a new owner clears the set-id bits
    os.fsync(file)


@contextmanager
def _opened(folder: int, place: str, flags: int) -> Iterator[int]:
    file = os.open(_name(place), flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)
    try:
        yield file
    finally:
        os.close(file)


def _read(folder: int, place: str, size: int) -> bytes | None:
    try:
        with _opened(folder, place, os.O_RDONLY) as file:
            return os.read(file, size + 1)
    except PermissionError:  # its mode shuts out even its owner
        return None


class Tree:
    def __init__(self, root: str) -> None:
        self.root = root  # absolute, and free of links
        self._prefix = _decoded(root).rstrip("/")
        self._resolved: dict[str, str] = {}

    def inside(self, path: str) -> str | None:
        """The place of one of the machine's absolute paths, if it is under the root."""
        return path[len(self._prefix) :] if f"{path}/".startswith(f"{self._prefix}/") else None

    def resolve(self, path: str) -> str:
        """Follow the links in a directory's path. The root itself is the empty string."""
        if path in self._resolved:
            return self._resolved[path]
        place, link, links, parts = "", "", 0, path.split("/")[::-1]
        while parts:
            if (part := parts.pop()) == "..":
                if not place and self._prefix:
                    raise StepError(Code.UNSAFE_LINK, f"the link {link} leads out of the root")
                place = place.rpartition("/")[0]
            elif part not in ("", "."):
                if (target := self._target(f"{place}/{part}")) is None:
                    place = f"{place}/{part}"
                    continue
                link, links = f"{place}/{part}", links + 1
                if links > MAX_LINKS:
                    raise StepError(Code.UNSAFE_LINK, f"the link {link} is part of a loop")
                if target.startswith("/"):
                    place, target = "", self.inside(target)
                if target is None:
                    raise StepError(Code.UNSAFE_LINK, f"the link {link} leads out of the root")
                parts += target.split("/")[::-1]
        self._resolved[path] = place
        return place

    def _target(self, place: str) -> str | None:
        found = self.look(place)
        if found is None or found.type != LINK:
            return None
        if found.access.uid not in (0, os.geteuid()):
            raise StepError(Code.UNSAFE_LINK, f"the link {place} belongs to another user")
        with self._parent(place) as folder:
            return _decoded(os.readlink(_name(place), dir_fd=folder))

    @contextmanager
    def _parent(self, place: str) -> Iterator[int]:
        """Open the directory that holds the place, one part at a time."""
        folder = os.open(self.root, _FOLDER)
        try:
            for part in _encoded(place).split(b"/")[1:-1]:
                outer, folder = folder, os.open(part, _FOLDER, dir_fd=folder)
                os.close(outer)
            yield folder
        finally:
            os.close(folder)

    def look(self, place: str, content: bytes | None = None) -> Found | None:
        """With `content`, also compare a file with it."""
        try:
            with self._parent(place) as folder:
                found = os.stat(_name(place), dir_fd=folder, follow_symlinks=False)
                kind = _KINDS.get(stat.S_IFMT(found.st_mode), "special file")
                fits = kind == FILE and content is not None and found.st_size == len(content)
                same = fits and _read(folder, place, found.st_size) == content
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise
        access = Access(stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid)
        return Found(kind, found.st_ino, access, same)

    def is_a(self, kind: str, place: str) -> bool:
        found = self.look(place)
        return found is not None and found.type == kind

    def names(self, place: str) -> set[str]:
        with self._parent(place) as folder, _opened(folder, place, _FOLDER) as inner:
            return set(map(_decoded, os.listdir(inner)))

    def make(self, place: str, kind: str, content: bytes, access: Access) -> int:
        """Make something whole where nothing is, and return its inode."""
        with self._parent(place) as folder:
            if kind == DIRECTORY:
                os.mkdir(_name(place), 0o700, dir_fd=folder)
            flags = _FOLDER if kind == DIRECTORY else os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with _opened(folder, place, flags) as file:
                write_all(file, content)
                _set_access(file, access)
                return os.fstat(file).st_ino

    def set_access(self, place: str, access: Access) -> None:
        with self._parent(place) as folder, _opened(folder, place, _FOLDER) as inner:
            _set_access(inner, access)

    def rename(self, source: str, place: str) -> None:
        """Within one directory, and over whatever is there."""
        with self._parent(place) as folder:
            os.rename(_name(source), _name(place), src_dir_fd=folder, dst_dir_fd=folder)

    def publish(self, source: str, place: str, kind: str) -> None:
        """Like `rename`, but raises FileExistsError. A file keeps its first name as well."""
        if kind == FILE:
            with self._parent(place) as folder:
                names = _name(source), _name(place)
                os.link(*names, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
        elif self.look(place):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        else:  # all that this can replace is an empty directory made since the line above
            self.rename(source, place)

    def delete(self, place: str, kind: str) -> None:
        with self._parent(place) as folder:
            (os.rmdir if kind == DIRECTORY else os.unlink)(_name(place), dir_fd=folder)

    def sync(self, place: str) -> None:
        """Make the names in this place's directory durable, if it is still there."""
        with suppress(FileNotFoundError, NotADirectoryError), self._parent(place) as folder:
            os.fsync(folder)


class DryRunTree(Tree):
    """Reads the disk, and keeps its own changes in memory."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._changed: dict[str, dict[str, Found | None]] = {}
        self._inodes = itertools.count(-1, -1)

    def _set(self, place: str, found: Found | None) -> None:
        self._changed.setdefault(dirname(place), {})[basename(place)] = found

    def look(self, place: str, content: bytes | None = None) -> Found | None:
        changed, name = self._changed.get(dirname(place), {}), basename(place)
        return changed[name] if name in changed else super().look(place, content)

    def names(self, place: str) -> set[str]:
        real = super().look(place)
        names = super().names(place) if real and real.type == DIRECTORY else set()
        changed = self._changed.get(place, {})
        return names - changed.keys() | {name for name, found in changed.items() if found}

    def make(self, place: str, kind: str, content: bytes, access: Access) -> int:
        self._set(place, found := Found(kind, next(self._inodes), access))
        return found.inode

    def set_access(self, place: str, access: Access) -> None:
        """A dry run need not remember it, since no later step reads it."""

    def rename(self, source: str, place: str) -> None:
        self._set(place, self.look(source))
        self._set(source, None)

    def publish(self, source: str, place: str, kind: str) -> None:
        self.rename(source, place)

    def delete(self, place: str, kind: str) -> None:
        self._set(place, None)

    def sync(self, place: str) -> None:
        """Nothing was written."""
