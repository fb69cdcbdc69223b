"""Checkpoints: C2SP signed notes over the log's origin, size and root, signed with Ed25519."""

import re
from base64 import b64decode, b64encode
from contextlib import suppress
from hashlib import sha256
from typing import Final

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from capward.errors import Code, RefusedError

NAME: Final = re.compile(r"[!-*,-~]{1,200}")  # printable, without spaces and plus signs
_ED25519: Final = b"\x01"
_SIGNED_BY: Final = "\N{EM DASH} "
_BODY: Final = re.compile(r"(.+)\n(0|[1-9][0-9]{0,18})\n([A-Za-z0-9+/]{43}=)\n(?:.+\n)*")


class BrokenLogError(RefusedError):
    """Records, a checkpoint and a key do not fit together."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.LOG_BROKEN, message)

    def __str__(self) -> str:
        return self.message


class Checkpoint(msgspec.Struct, frozen=True):
    origin: str
    size: int
    root: bytes


def _key_id(name: str, public: bytes) -> bytes:
    return sha256(name.encode() + b"\n" + public).digest()[:4]


def unchecked(note: str) -> Checkpoint:
    """What a note says, whoever signed it."""
    if not (body := _BODY.fullmatch(note.rpartition("\n\n")[0] + "\n")):
        raise BrokenLogError("this is not a checkpoint: origin, size, root and a signature")
    return Checkpoint(body[1], int(body[2]), b64decode(body[3]))


def checked(note: str, key: str) -> Checkpoint:
    """What a note says, if that key signed it. Other signatures are ignored."""
    try:
        name, key_id, encoded = key.strip().split("+", 2)
        public = b64decode(encoded, validate=True)
        if public[:1] != _ED25519 or key_id != _key_id(name, public).hex():
            raise ValueError
        verifier = Ed25519PublicKey.from_public_bytes(public[1:])
    except ValueError:
        raise BrokenLogError("the key is not an Ed25519 key of the form NAME+ID+BASE64") from None
    found = unchecked(note)
    body, _, signatures = note.rpartition("\n\n")
    for line in signatures.split("\n")[:-1]:
        signer, _, encoded = line.rpartition(" ")
        with suppress(ValueError, InvalidSignature):
            signature = b64decode(encoded, validate=True)
            if (signer, signature[:4].hex(), found.origin) == (_SIGNED_BY + name, key_id, name):
                verifier.verify(signature[4:], body.encode() + b"\n")
                return found
    raise BrokenLogError(f"the checkpoint has no valid signature by the key {name}+{key_id}")


class CheckpointSigner:
    """The same secret gives the same key, and so the same notes, in every collector."""

    def __init__(self, secret: str, origin: str = "") -> None:
        self._private = Ed25519PrivateKey.from_private_bytes(sha256(secret.encode()).digest())
        public = _ED25519 + self._private.public_key().public_bytes_raw()
        self._origin = origin or f"capward/{sha256(public).hexdigest()[:16]}"
        self._id = _key_id(self._origin, public)
        self.key = f"{self._origin}+{self._id.hex()}+{b64encode(public).decode()}\n"

    def sign(self, size: int, root: bytes) -> str:
        body = f"{self._origin}\n{size}\n{b64encode(root).decode()}\n"
        signature = b64encode(self._id + self._private.sign(body.encode())).decode()
        return f"{body}\n{_SIGNED_BY}{self._origin} {signature}\n"
