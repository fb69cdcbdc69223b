"""Sign-in tokens: short-lived substitutes for an API key, so that no link or browser holds the key.

Nothing is stored. A token is signed over its key's hash with the gateway's NATS password. So every
replica accepts it, it ends with its key, and a reader of the registry cannot make one.
"""

import hashlib
import hmac
import re
from typing import Final, Literal
from urllib.parse import urlsplit

import msgspec

Kind = Literal["link", "session"]

LIFE_SECONDS: Final[dict[Kind, int]] = {"link": 3600, "session": 12 * 3600}

_TOKEN: Final = re.compile(r"(link|session)1\.([0-9a-f]{16})\.([0-9]{1,12})\.[0-9a-f]{64}")


class Claims(msgspec.Struct, frozen=True):
    """What a token claims, before its signature is checked."""

    kind: Kind
    key_tag: str  # identifies the API key without showing its hash
    expires: int  # Unix seconds


def read(token: str) -> Claims | None:
    """None if the text is not a sign-in token."""
    found = _TOKEN.fullmatch(token)
    return found and Claims("link" if found[1] == "link" else "session", found[2], int(found[3]))


def key_tag_of(key_hash: str) -> str:
    return hashlib.sha256(key_hash.encode()).hexdigest()[:16]


def link_to(api_url: str, token: str) -> str:
    """Browsers keep what follows '#' to themselves, so no proxy logs it."""
    return f"{api_url}/#sign-in={token}"


def shared_secret(nats_url: str) -> bytes:
    """What every replica of the gateway knows, and no caller: its login to NATS."""
    return urlsplit(nats_url.split(",")[0]).netloc.rpartition("@")[0].encode()


class TokenSigner:
    def __init__(self, nats_url: str) -> None:
        self._secret = shared_secret(nats_url)

    def issue(self, kind: Kind, key_hash: str, now: float) -> str:
        return self._token(kind, key_hash, int(now) + LIFE_SECONDS[kind])

    def verify(self, token: str, key_hash: str, now: float) -> bool:
        claims = read(token)
        if claims is None or now >= claims.expires:
            return False
        return hmac.compare_digest(token, self._token(claims.kind, key_hash, claims.expires))

    def _token(self, kind: Kind, key_hash: str, expires: int) -> str:
        text = f"{kind}1.{key_tag_of(key_hash)}.{expires}"
        return f"{text}.{hmac.digest(self._secret, f'{text}.{key_hash}'.encode(), 'sha256').hex()}"
