"""Messages about nodes' declarations, between the registry, the verifier and a link agent."""

import hashlib
from typing import Annotated, Final, Literal

import msgspec

from capward.mesh.api.commands import Value
from capward.mesh.api.registry import ToRegistry, Write
from capward.mesh.base.units import MIB
from capward.mesh.policy.records import Pushed
from capward.mesh.protocol.limits import ID_CHARS, MESSAGE_CHARS

DECLARATION_BYTES: Final = 16 * MIB  # the host's limit
REPORTED_STEPS: Final = 100
SIGNED_PREFIX: Final = b"capward node declaration v1\0"

Short = Annotated[str, msgspec.Meta(max_length=ID_CHARS)]
Whole = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


def digest_of(declaration: bytes) -> str:
    """The digest in the form that the host computes too."""
    return f"sha256:{hashlib.sha256(declaration).hexdigest()}"


class Address(msgspec.Struct, frozen=True):
    """A declaration. Its other fields are stored as they are, and are the host's to check."""

    host: Short
    serial: Whole


class Signed(Value, frozen=True):
    """`signature` is DER ECDSA with SHA-256, of SIGNED_PREFIX and the text."""

    text: str
    signature: bytes

    def __repr__(self) -> str:
        return "Signed(...)"


class Fetch(Value, frozen=True, forbid_unknown_fields=True):
    """Workers that share a NATS login can read each other's replies, but not their requests.

    So the answer is sealed with AES-GCM under `key`, which is used once. It is empty if `have` is
    still the declaration's digest, and null if there is no declaration.
    """

    key: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    have: Short = ""


class NodeReport(Value, frozen=True, forbid_unknown_fields=True):
    """`applying` is the intent, and the other states are outcomes."""

    operation: Short
    serial: Whole
    digest: Short
    state: Literal["applying", "applied", "failed", "refused"]
    changed: Whole = 0
    steps: Annotated[tuple[tuple[Short, Short], ...], msgspec.Meta(max_length=REPORTED_STEPS)] = ()
    code: Short = ""
    resource: Short = ""
    message: Annotated[str, msgspec.Meta(max_length=MESSAGE_CHARS)] = ""
    still: bool = False  # nothing was done, so this is for the status and not for the evidence


class NodeStatus(msgspec.Struct, frozen=True):
    """`pending` until the node reports on this very declaration."""

    node: str
    serial: int
    digest: str
    pushed_at: str
    pushed_by: str
    state: Literal["pending", "applying", "applied", "failed", "refused"]
    applied_serial: int | None
    reported_at: str | None
    resource: str = ""
    message: str = ""


class PushDeclaration(Write[Pushed], frozen=True):
    node: str
    text: str


class RemoveDeclaration(Write[None], frozen=True):
    node: str


class ReadDeclaration(ToRegistry[Signed], frozen=True):
    node: str


class ReadDeclaringKey(ToRegistry[str], frozen=True):
    """Its public half, as PEM."""


class NoteNodeReport(ToRegistry[None], frozen=True):
    """Answered once it is stored."""

    node: str
    agent: str
    report: NodeReport


class ListDeclared(ToRegistry[list[NodeStatus]], frozen=True):
    pass
