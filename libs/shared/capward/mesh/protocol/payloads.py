"""Job payloads: where they live in Redis, and how their JSON is read.

Submitters write `ctx:*` and workers `res:<job id>`. The mesh copies what it judged to
`input:*` and `output:*`, which neither can write, and passes on pointers to the copies.
"""

import hashlib
from typing import Any, Final

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.base.units import MIB
from capward.mesh.protocol.limits import JSON_DEPTH, PAYLOAD_BYTES

SCHEME: Final = "redis://"
CONTEXT: Final = "ctx:"
RESULT: Final = "res:"
INPUT: Final = "input:"
OUTPUT: Final = "output:"


def pointer(key: str) -> str:
    return SCHEME + key


def key_of(ptr: str) -> str:
    """The key that a pointer names, or "" if it is not a Redis pointer."""
    return ptr[len(SCHEME) :] if ptr.startswith(SCHEME) else ""


def copy_key(prefix: str, job_id: str, data: bytes) -> tuple[str, str]:
    """The key for these bytes, and their SHA-256."""
    digest = hashlib.sha256(data).hexdigest()
    return f"{prefix}{job_id}:{digest[:32]}", digest


def too_large(size: int) -> RefusedError:
    return RefusedError(
        Code.PAYLOAD_TOO_LARGE,
        f"the payload has {size} bytes; the limit is {PAYLOAD_BYTES // MIB} MiB. "
        "Store large data elsewhere and send a reference.",
    )


def parse_json(data: bytes, what: str = "the payload") -> Any:
    """Decode strict UTF-8 JSON within the depth limit, or raise RefusedError."""
    try:
        value = msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep(what) from None
    except UnicodeDecodeError:
        raise RefusedError(Code.PAYLOAD_NOT_JSON, f"{what} is not UTF-8 text") from None
    except msgspec.DecodeError as error:
        raise RefusedError(Code.PAYLOAD_NOT_JSON, f"{what} is not JSON ({error})") from None
    # With few brackets it cannot be deep, which spares most payloads the walk.
    if data.count(b"[") + data.count(b"{") > JSON_DEPTH and _deeper_than(value, JSON_DEPTH):
        raise _too_deep(what)
    return value


def _too_deep(what: str) -> RefusedError:
    return RefusedError(Code.PAYLOAD_TOO_DEEP, f"{what} nests deeper than {JSON_DEPTH} levels")


def _deeper_than(value: Any, limit: int) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(limit):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, list | dict)
        ]
    return bool(level)
