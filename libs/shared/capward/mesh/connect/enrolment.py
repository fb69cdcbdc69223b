"""What an enrolled worker keeps: its key, who it is, and the mesh's keys that it trusts."""

from pathlib import Path
from typing import Final

import msgspec

from capward.mesh.protocol import documents, signing
from capward.mesh.protocol.documents import DocumentError
from capward.mesh.protocol.signing import PrivateKey, PublicKey

FORMAT_VERSION: Final = 1
FILE_NAME: Final = "trust.json"
KEY_NAME: Final = "worker.key"


class Enrolment(msgspec.Struct, frozen=True):
    """`trust.json`. It holds no secret; `key_file` is relative to it."""

    version: int
    worker_id: str
    agent_id: str
    tenant_id: str
    proof_key_id: str
    key_file: str
    scheduler_id: str
    keys: dict[str, str]


class Trust(msgspec.Struct, frozen=True):
    enrolment: Enrolment
    key: PrivateKey
    mesh_keys: dict[str, PublicKey]


def read(path: Path) -> Enrolment:
    written = documents.load_file(path)
    if not isinstance(written, dict) or written.get("version") != FORMAT_VERSION:
        raise DocumentError(str(path), f"this release reads version {FORMAT_VERSION} of this file")
    try:
        return msgspec.convert(written, Enrolment)
    except msgspec.ValidationError as error:
        raise DocumentError(str(path), str(error)) from None


def load(path: Path) -> Trust:
    enrolment = read(path)
    key_path = path.parent / enrolment.key_file
    key = signing.private_key(documents.read_text(key_path))
    if key is None:
        raise DocumentError(str(key_path), "this is not an unencrypted P-256 private key in PEM")
    pinned = {
        name: found for name, pem in enrolment.keys.items() if (found := signing.public_key(pem))
    }
    if not pinned or len(pinned) < len(enrolment.keys):
        raise DocumentError(str(path), "keys must be P-256 public keys in PEM")
    return Trust(enrolment, key, pinned)
