"""A pack's files, from a folder or an archive. Nothing is ever unpacked to disk."""

import gzip
import io
import posixpath
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any, Final

from capward.errors import Code, RefusedError
from capward.mesh.base.units import MIB
from capward.mesh.protocol import documents
from capward.mesh.protocol.names import quoted

UPLOAD_BYTES: Final = 64 * MIB
UNPACKED_BYTES: Final = 256 * MIB
FILE_BYTES: Final = 32 * MIB
FILES: Final = 2048
MANIFESTS: Final = ("pack.yaml", "pack.yml")
_TOO_LARGE: Final = f"the archive unpacks to more than {UNPACKED_BYTES // MIB} MiB"


def invalid(message: str) -> RefusedError:
    return RefusedError(Code.PACK_INVALID, message)


def inner_path(written: str) -> str:
    """The path in its plain form, if it stays inside the pack."""
    path = written.replace("\\", "/")
    if (
        path.startswith("/")
        or PureWindowsPath(path).drive
        or ".." in path.split("/")
        or "\0" in path
    ):
        raise invalid(f"the path {quoted(written)} leaves the pack")
    return posixpath.normpath(path)


class PackFiles:
    def __init__(self, fetch: Callable[[str], bytes | None]) -> None:
        self._fetch = fetch
        self.used: dict[str, bytes] = {}

    def manifest_name(self) -> str:
        found = [name for name in MANIFESTS if self._fetch(name) is not None]
        if len(found) > 1:
            raise invalid("the pack has both pack.yaml and pack.yml. Keep one.")
        return found[0]

    def read(self, written: str) -> bytes:
        path = inner_path(written)
        if (data := self._fetch(path)) is None:
            raise invalid(f"the pack has no file {quoted(written)}. Links are not followed.")
        self.used[path] = data
        return data

    def archive_of_used(self) -> bytes:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for path, data in self.used.items():
                member = tarfile.TarInfo(path)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        return packed.getvalue()


def _root(paths: list[str]) -> str:
    """The folder that holds the manifest: the top, or the only one just below it."""
    holders = {posixpath.dirname(p) for p in paths if posixpath.basename(p) in MANIFESTS}
    below = sorted(folder for folder in holders if "/" not in folder)
    if "" not in holders and len(below) != 1:
        raise invalid("a pack has pack.yaml at its top, or in a single folder there")
    return below[0]


def from_folder(folder: Path) -> PackFiles:
    found = (p for name in MANIFESTS for depth in ("", "*/") for p in folder.glob(depth + name))
    manifests = [
        p.relative_to(folder).as_posix() for p in found if p.is_file() and not p.is_symlink()
    ]
    root = (folder / _root(manifests)).resolve()

    def fetch(path: str) -> bytes | None:
        file = root / path
        try:
            plain = file.resolve() == file and file.is_file()
        except (OSError, RuntimeError):
            return None
        return documents.read_bytes(file, FILE_BYTES) if plain else None

    return PackFiles(fetch)


class _SizeLimitedReader(io.RawIOBase):
    """Counts what comes out of the decompressor, headers included."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._room = UNPACKED_BYTES + 4 * MIB

    def read(self, size: int = -1) -> bytes:
        data: bytes = self._source.read(size)
        self._room -= len(data)
        if self._room < 0:
            raise invalid(_TOO_LARGE)
        return data


def from_archive(data: bytes) -> PackFiles:
    if len(data) > UPLOAD_BYTES:
        raise invalid(f"the archive is larger than {UPLOAD_BYTES // MIB} MiB")
    source = io.BytesIO(data)
    stream = _SizeLimitedReader(
        gzip.GzipFile(fileobj=source) if data.startswith(b"\x1f\x8b") else source
    )
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=MIB) as archive:
            contents = _contents(archive)
    except (tarfile.TarError, OSError, EOFError, zlib.error, RecursionError):
        raise invalid(
            "this is not a whole tar or tar.gz archive. Make one with `tar -czf`."
        ) from None
    root = _root(list(contents))
    return PackFiles(lambda path: contents.get(posixpath.join(root, path)))


def _contents(archive: tarfile.TarFile) -> dict[str, bytes]:
    contents: dict[str, bytes] = {}
    total = 0
    for count, member in enumerate(archive, 1):
        path = inner_path(member.name)
        total += member.size
        if len(contents) + member.isfile() > FILES or count > 4 * FILES:
            raise invalid(f"the archive has more than {FILES} files")
        if member.size > FILE_BYTES:
            raise invalid(f"{quoted(path)} is larger than {FILE_BYTES // MIB} MiB")
        if total > UNPACKED_BYTES:
            raise invalid(_TOO_LARGE)
        if member.isfile() and (file := archive.extractfile(member)):
            if path in contents:
                raise invalid(f"the archive holds {quoted(path)} twice")
            contents[path] = file.read()
    return contents
