"""Who is calling, and what their role allows."""

from collections.abc import Mapping
from typing import Final

from capward.errors import Code, RefusedError
from capward.mesh.authority import KEYS, Change, hash_api_key
from capward.mesh.records import ApiKey, Role
from capward.mesh.replica import Replica

Roles = tuple[Role, ...]

ADMINS: Final[Roles] = ("admin",)
PUBLISHERS: Final[Roles] = ("admin", "publisher")
VIEWERS: Final[Roles] = ("admin", "viewer")
RECORDERS: Final[Roles] = ("admin", "recorder")
EVERYONE: Final[Roles] = ("admin", "publisher", "viewer")  # a worker's key only reads payloads


class Keyring:
    """The API keys in force, by their hash."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._keys: dict[str, ApiKey] = {}
        self._index(None)
        replica.on_change(self._index)

    def _index(self, changes: list[Change] | None) -> None:
        if changes is None or any(change.section == KEYS for change in changes):
            keys = self._replica.authority.keys.values()
            self._keys = {key.key_hash: key for key in keys if not key.revoked_at}

    async def identify(self, headers: Mapping[str, str], *, stale_ok: bool = False) -> ApiKey:
        """Raise RefusedError, or UnavailableError if the registry cannot vouch for the answer."""
        digest = hash_api_key(_offered(headers))
        if not stale_ok:
            await self._replica.current()
        if digest not in self._keys:
            await self._replica.confirmed()  # it may have been issued a moment ago
        if digest not in self._keys:
            raise RefusedError(
                Code.UNAUTHENTICATED,
                "the API key is unknown or revoked. An admin makes one with `capward key create`.",
            )
        return self._keys[digest]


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
