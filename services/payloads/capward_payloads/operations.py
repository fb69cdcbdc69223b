"""Who asks the store, what they can ask, and what it answers."""

from typing import Literal

import msgspec

from capward.errors import Refusal
from capward.mesh.protocol.limits import PAYLOAD_BYTES


class Publisher(msgspec.Struct, frozen=True):
    """Reaches its owner's uploads, and the inputs and results of that tenant's jobs."""

    owner: str  # a tenant, or ALL_TENANTS
    writes: bool = True
    inputs_only: bool = False  # it reads nothing else


class Worker(msgspec.Struct, frozen=True):
    """Reads the inputs of its open attempts, and writes their results."""

    id: str  # on the shared login: the id that it claims, or ""
    shared: bool = False
    # Kept by the store where there is no id. By job id: the worker whose input this party has
    # read, or "" if it has read those of several.
    served: dict[bytes, bytes] = {}


class Read(msgspec.Struct, frozen=True):
    """Answered with Found, or None."""

    name: bytes
    offset: int = 0
    length: int = PAYLOAD_BYTES  # 0 asks only for the size and the lifetime


class Write(msgspec.Struct, frozen=True):
    """Answered with whether `only_if` held. A result takes no lifetime: its job decides."""

    name: bytes
    data: bytes
    lifetime_ms: int = 0  # 0 for the default
    keep_lifetime: bool = False
    only_if: Literal["", "absent", "present"] = ""
    # For a value that comes in pieces, in order. It appears with the last one.
    offset: int = 0
    size: int = 0  # of the whole


class Delete(msgspec.Struct, frozen=True):
    """Answered with whether there was such an upload."""

    name: bytes


class Expire(msgspec.Struct, frozen=True):
    """Answered with whether the upload has the new lifetime. A claimed one keeps its job's."""

    name: bytes
    lifetime_ms: int | None  # None for no end; 0 or less deletes it
    only_if: tuple[str, ...] = ()  # of Redis's NX, XX, GT and LT


class Found(msgspec.Struct, frozen=True):
    size: int  # of the whole value
    data: bytes  # the part that was asked for
    lifetime_ms: int  # -1 for no end


Party = Publisher | Worker
Operation = Read | Write | Delete | Expire
Answer = Found | Refusal | bool | None
