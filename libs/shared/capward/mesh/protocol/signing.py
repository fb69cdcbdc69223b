"""CAP's signatures: DER ECDSA over SHA-256 with P-256 keys, of a packet without its signature."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Final

from cryptography.exceptions import InvalidSignature, InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from capward.wire.packet_pb2 import BusPacket

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

AUDIENCE: Final = "cordum-scheduler"  # fixed by CAP
NONCE_BYTES: Final = 32
SKEW_MS: Final = 60_000

_SEAL_NONCE_BYTES: Final = 12
_ECDSA: Final = ec.ECDSA(hashes.SHA256())
_SIGNATURE_TAG: Final = b"\x72"  # field 14, length-delimited
_PHASES: Final = {
    "worker_handshake_challenge_request": b"CHALLENGE-REQUEST",
    "worker_handshake_challenge": b"CHALLENGE",
    "worker_handshake_authenticate": b"AUTHENTICATE",
    "worker_handshake_result": b"RESULT",
}


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: PrivateKey) -> str:
    form = serialization.PrivateFormat.PKCS8
    return key.private_bytes(
        serialization.Encoding.PEM, form, serialization.NoEncryption()
    ).decode()


def public_pem(key: PublicKey) -> str:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_bytes(serialization.Encoding.PEM, form).decode()


def key_id(key: PublicKey) -> str:
    return hashlib.sha256(public_pem(key).encode()).hexdigest()[:16]


@lru_cache(maxsize=65536)
def public_key(pem: str) -> PublicKey | None:
    """None unless it is a P-256 public key."""
    try:
        key = serialization.load_pem_public_key(pem.encode())
    except (ValueError, UnsupportedAlgorithm):
        return None
    return key if isinstance(key, PublicKey) and isinstance(key.curve, ec.SECP256R1) else None


def private_key(pem: str) -> PrivateKey | None:
    try:
        key = serialization.load_pem_private_key(pem.encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
    return key if isinstance(key, PrivateKey) and isinstance(key.curve, ec.SECP256R1) else None


def _prefix(packet: BusPacket) -> bytes:
    """Each phase of the trust exchange has its own, so that none can pass for another."""
    phase = _PHASES.get(packet.WhichOneof("payload") or "")
    return b"CAP-WORKER-HANDSHAKE-%s-V1\0" % phase if phase else b""


def signed(packet: BusPacket, key: PrivateKey) -> bytes:
    packet.ClearField("signature")
    packet.signature = sign(key, _prefix(packet) + packet.SerializeToString(deterministic=True))
    return packet.SerializeToString(deterministic=True)


def _covered(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The signature with each message that it may cover: the packet re-encoded, then as sent.

    Protobuf runtimes order maps differently, so re-encoding may not give the signed bytes.
    """
    packet = BusPacket.FromString(data)
    signature, prefix = packet.signature, _prefix(packet)
    if 0 < len(signature) < 128:
        packet.ClearField("signature")
        yield signature, prefix + (encoded := packet.SerializeToString(deterministic=True))
        field = _SIGNATURE_TAG + bytes([len(signature)]) + signature
        if (cut := data.replace(field, b"", 1)) != encoded:
            yield signature, prefix + cut


def is_signed_by(data: bytes, keys: Iterable[PublicKey | None]) -> bool:
    """`data` must parse as a packet."""
    candidates = [key for key in keys if key]
    for signature, message in _covered(data):
        if any(verifies(key, signature, message) for key in candidates):
            return True
    return False


def sign(key: PrivateKey, message: bytes) -> bytes:
    return key.sign(message, _ECDSA)


def verifies(key: PublicKey, signature: bytes, message: bytes) -> bool:
    try:
        key.verify(signature, message, _ECDSA)
    except InvalidSignature:
        return False
    return True


def sealed(key: bytes, message: bytes) -> bytes:
    nonce = os.urandom(_SEAL_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, message, None)


def unsealed(key: bytes, data: bytes) -> bytes | None:
    try:
        return AESGCM(key).decrypt(data[:_SEAL_NONCE_BYTES], data[_SEAL_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        return None
