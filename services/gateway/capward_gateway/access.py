"""Who is calling, and what their role allows."""

import re
import time
from collections.abc import Mapping
from typing import Final

from capward.errors import Code, RefusedError
from capward.mesh.policy.authority import KEYS, Change, hash_api_key
from capward.mesh.policy.records import ApiKey, Role
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward_gateway import sign_in

Roles = tuple[Role, ...]

ADMINS: Final[Roles] = ("admin",)
PUBLISHERS: Final[Roles] = ("admin", "publisher")
VIEWERS: Final[Roles] = ("admin", "viewer")
RECORDERS: Final[Roles] = ("admin", "recorder")
READERS: Final[Roles] = ("admin", "publisher", "viewer")  # of jobs, topics and schemas


# The paths to which a dashboard session may write. It may also read what a viewer may.
_SESSION_WRITES: Final = re.compile(r"/(jobs|dlq|drains|rollout)(/.*)?")


class Authenticator:
    """Finds the API key behind a request, which sends the key itself or a sign-in token."""

    def __init__(self, registry: RegistryCopy, signer: sign_in.TokenSigner) -> None:
        self.signer = signer
        self._registry = registry
        self._by_hash: dict[str, ApiKey] = {}
        self._by_tag: dict[str, ApiKey] = {}
        self._index(None)
        registry.on_change(self._index)

    def _index(self, changes: list[Change] | None) -> None:
        if changes is None or any(change.section == KEYS for change in changes):
            keys = self._registry.authority.keys.values()
            self._by_hash = {key.key_hash: key for key in keys if not key.revoked_at}
            self._by_tag = {
                sign_in.key_tag_of(digest): key for digest, key in self._by_hash.items()
            }

    def find(self, headers: Mapping[str, str]) -> ApiKey | None:
        """Look in this replica's copy of the registry, without checking that it is current."""
        token = _token_in(headers)
        if (claims := sign_in.read(token)) is None:
            return self._by_hash.get(hash_api_key(token))
        key = self._by_tag.get(claims.key_tag)
        return key if key and self.signer.verify(token, key.key_hash, time.time()) else None

    async def identify(
        self,
        headers: Mapping[str, str],
        *,
        stale_ok: bool = False,
        kinds: tuple[sign_in.Kind, ...] = (),
    ) -> ApiKey:
        """Raise RefusedError, or UnavailableError if the registry's copy may be out of date."""
        claims = sign_in.read(_token_in(headers))
        if not stale_ok:
            await self._registry.current()
        if (key := self.find(headers)) is None:
            await self._registry.confirmed()  # it may have been issued a moment ago
            key = self.find(headers)
        if key is None:
            raise RefusedError(
                Code.UNAUTHENTICATED,
                f"the {claims.kind} has expired, or its key is revoked. "
                "`capward dashboard` prints a new sign-in link."
                if claims
                else "the API key is unknown or revoked. "
                "An admin makes one with `capward key create`.",
            )
        if claims and claims.kind not in kinds:
            raise RefusedError(
                Code.FORBIDDEN, f"a dashboard's {claims.kind} cannot do this. Use an API key."
            )
        return key


def token_kinds_for(method: str, path: str, roles: Roles) -> tuple[sign_in.Kind, ...]:
    """The sign-in tokens that a route accepts. No such route gives out a key or a credential."""
    if path == "/sessions":
        return ("link",)
    allowed = "viewer" in roles if method == "GET" else _SESSION_WRITES.fullmatch(path)
    # /config shows credentials to admins.
    return ("session",) if allowed and path != "/config" else ()


def _token_in(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if key := headers.get("x-api-key") or (token.strip() if scheme.lower() == "bearer" else ""):
        return key
    raise RefusedError(
        Code.UNAUTHENTICATED, "no API key was sent. Put one in X-API-Key, or send it as a Bearer."
    )


def require(key: ApiKey, roles: Roles) -> None:
    if key.role not in roles:
        raise RefusedError(
            Code.FORBIDDEN,
            f"this key has the role {key.role}. Use one with the role {' or '.join(roles)}.",
        )
