"""Files named on the command line, where `-` is standard input."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from capward.mesh.base.units import MIB
from capward.mesh.protocol import documents
from capward.mesh.protocol.documents import FILE_BYTES, DocumentError
from capward_cli.exits import InputError


def read(path: Path, limit: int = FILE_BYTES) -> tuple[bytes, str]:
    """The bytes, and a name for messages."""
    if str(path) != "-":
        return documents.read_bytes(path, limit), str(path)
    data = sys.stdin.buffer.read(limit + 1)
    if len(data) > limit:
        raise DocumentError("standard input", f"is larger than {limit // MIB} MiB")
    return data, "standard input"


def load(path: Path) -> Any:
    return documents.load(*read(path))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report an OSError as bad input that names the path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from None
