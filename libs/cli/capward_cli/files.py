"""Files named on the command line, where `-` is standard input."""

import sys
from pathlib import Path
from typing import Any

from capward.mesh import documents
from capward.mesh.documents import FILE_BYTES, DocumentError
from capward.mesh.limits import MIB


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
