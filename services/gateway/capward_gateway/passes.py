"""Passes: short-lived stand-ins for an API key, so that no link, log or browser holds the key.

Nothing is stored. A pass is signed over its key's hash with the gateway's own server passwords:
every replica accepts it, it ends with its key, and reading the registry is not enough to make one.
"""

import hashlib
import hmac
import re
from typing import Final, Literal
from urllib.parse import urlsplit

import msgspec

Kind = Literal["link", "session"]

LIFE_SECONDS: Final[dict[Kind, int]] = {"link": 3600, "session": 12 * 3600}

_FORM: Final = re.compile(r"(link|session)1\.([0-9a-f]{16})\.([0-9]{1,12})\.[0-9a-f]{64}")


class Pass(msgspec.Struct, frozen=True):
    """What a token says of itself, before it is checked."""

    kind: Kind
    tag: str  # names its key
    expires: int  # Unix seconds


def read(token: str) -> Pass | None:
    """None if the token is no pass."""
    found = _FORM.fullmatch(token)
    return found and Pass("link" if found[1] == "link" else "session", found[2], int(found[3]))


def tag_of(key_hash: str) -> str:
    return hashlib.sha256(key_hash.encode()).hexdigest()[:16]


def link_to(api_url: str, token: str) -> str:
    """Browsers keep what follows '#' to themselves, so no proxy logs it."""
    return f"{api_url}/#sign-in={token}"


class Seal:
    def __init__(self, nats_url: str, redis_url: str) -> None:
        passwords = [urlsplit(url.split(",")[0]).password for url in (nats_url, redis_url)]
        self._secret = msgspec.json.encode(passwords)

    def issue(self, kind: Kind, key_hash: str, now: float) -> str:
        return self._token(kind, key_hash, int(now) + LIFE_SECONDS[kind])

    def admits(self, token: str, key_hash: str, now: float) -> bool:
        said = read(token)
        if said is None or now >= said.expires:
            return False
        return hmac.compare_digest(token, self._token(said.kind, key_hash, said.expires))

    def _token(self, kind: Kind, key_hash: str, expires: int) -> str:
        text = f"{kind}1.{tag_of(key_hash)}.{expires}"
        return f"{text}.{hmac.digest(self._secret, f'{text}.{key_hash}'.encode(), 'sha256').hex()}"
