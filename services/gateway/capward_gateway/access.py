"""Who is calling, and what their role allows."""

import re
import time
from collections.abc import Mapping
from typing import Final

from capward.errors import Code, RefusedError
from capward.mesh.policy.authority import KEYS, Change, hash_api_key
from capward.mesh.policy.records import ApiKey, Role
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward_gateway import passes

Roles = tuple[Role, ...]

ADMINS: Final[Roles] = ("admin",)
PUBLISHERS: Final[Roles] = ("admin", "publisher")
VIEWERS: Final[Roles] = ("admin", "viewer")
RECORDERS: Final[Roles] = ("admin", "recorder")
EVERYONE: Final[Roles] = ("admin", "publisher", "viewer")  # a worker's key only reads payloads


# What the dashboard changes. A session may also read all that a viewer may, and nothing else.
_SESSION_WRITES: Final = re.compile(r"/(jobs|dlq|drains|rollout)(/.*)?")


class Keyring:
    """The API keys in force, by their hash, and the passes that stand in for them."""

    def __init__(self, registry: RegistryCopy, seal: passes.Seal) -> None:
        self.seal = seal
        self._registry = registry
        self._keys: dict[str, ApiKey] = {}
        self._tagged: dict[str, ApiKey] = {}
        self._index(None)
        registry.on_change(self._index)

    def _index(self, changes: list[Change] | None) -> None:
        if changes is None or any(change.section == KEYS for change in changes):
            keys = self._registry.authority.keys.values()
            self._keys = {key.key_hash: key for key in keys if not key.revoked_at}
            self._tagged = {passes.tag_of(digest): key for digest, key in self._keys.items()}

    def find(self, headers: Mapping[str, str]) -> ApiKey | None:
        """By what this replica knows now."""
        token = _offered(headers)
        if (said := passes.read(token)) is None:
            return self._keys.get(hash_api_key(token))
        key = self._tagged.get(said.tag)
        return key if key and self.seal.admits(token, key.key_hash, time.time()) else None

    async def identify(
        self,
        headers: Mapping[str, str],
        *,
        stale_ok: bool = False,
        kinds: tuple[passes.Kind, ...] = (),
    ) -> ApiKey:
        """Raise RefusedError, or UnavailableError if the registry cannot vouch for the answer."""
        said = passes.read(_offered(headers))
        if not stale_ok:
            await self._registry.current()
        if (key := self.find(headers)) is None:
            await self._registry.confirmed()  # it may have been issued a moment ago
            key = self.find(headers)
        if key is None:
            raise RefusedError(
                Code.UNAUTHENTICATED,
                f"the {said.kind} has expired, or its key is revoked. "
                "`capward dashboard` prints a new sign-in link."
                if said
                else "the API key is unknown or revoked. "
                "An admin makes one with `capward key create`.",
            )
        if said and said.kind not in kinds:
            raise RefusedError(
                Code.FORBIDDEN, f"a dashboard's {said.kind} cannot do this. Use an API key."
            )
        return key


def passes_for(method: str, path: str, roles: Roles) -> tuple[passes.Kind, ...]:
    """The passes that a route takes in place of a key. None leads to a lasting secret."""
    if path == "/sessions":
        return ("link",)
    allowed = "viewer" in roles if method == "GET" else _SESSION_WRITES.fullmatch(path)
    return ("session",) if allowed and path != "/config" else ()  # it shows credentials to admins


def _offered(headers: Mapping[str, str]) -> str:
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
