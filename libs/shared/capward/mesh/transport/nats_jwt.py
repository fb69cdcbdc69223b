"""NATS auth callout: its subjects, and the NKey-signed JWTs that answer it."""

import base64
import binascii
import hashlib
import secrets
from typing import Any, Final

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from capward.mesh.base.times import now_ms

AUTH: Final = "$SYS.REQ.USER.AUTH"
LIST: Final = "$SYS.REQ.SERVER.PING.CONNZ"
KICK: Final = "$SYS.REQ.SERVER.*.KICK"

_ACCOUNT_KEY: Final = b"\0"  # the first byte of an account's NKey, which spells it with an A


def _text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def claims_in(jwt: bytes) -> dict[str, Any]:
    """Unverified: only the server can publish where these arrive."""
    return msgspec.json.decode(base64.urlsafe_b64decode(jwt.split(b".")[1] + b"=="), type=dict)


class Issuer:
    def __init__(self, secret: str) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(secret.encode()).digest())
        raw = _ACCOUNT_KEY + self._key.public_key().public_bytes_raw()
        checksum = binascii.crc_hqx(raw, 0).to_bytes(2, "little")
        self.nkey = base64.b32encode(raw + checksum).decode()

    def jwt(self, subject: str, audience: str, body: dict[str, Any], name: str = "") -> str:
        claims = {"jti": secrets.token_hex(16), "iat": now_ms() // 1000, "iss": self.nkey}
        claims |= {"sub": subject, "aud": audience, "name": name, "nats": body | {"version": 2}}
        parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, claims)
        signed = ".".join(_text(msgspec.json.encode(part)) for part in parts)
        return f"{signed}.{_text(self._key.sign(signed.encode()))}"
