"""Who is calling, and for which tenant. The login says so, and no field of a request does."""

import hashlib
import hmac
from collections.abc import Mapping
from functools import lru_cache
from typing import Final

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.policy import api_keys
from capward.mesh.policy.authority import Authority
from capward.mesh.policy.records import ApiKey
from capward.mesh.protocol import names, subjects
from capward.mesh.protocol.limits import NAME_CHARS
from capward.mesh.protocol.names import ALL_TENANTS, quoted

REQUEST_INFO: Final = "Nats-Request-Info"  # what the server says of a request's sender
KEY_USER: Final = "*key:"  # how a `connection_name` begins, and no worker's id
WRITING_ROLES: Final = ("admin", "publisher")


class Caller(msgspec.Struct, frozen=True, omit_defaults=True):
    tenant: str  # or ALL_TENANTS
    actor: str  # as the evidence names it
    topics: tuple[str, ...] = ()  # the patterns on which it may submit; with none, all
    read_only: bool = False  # it may not submit, cancel or upload

    @classmethod
    def of(cls, key: ApiKey) -> "Caller":
        return cls(key.tenant, f"key:{key.name}", key.topics, key.role not in WRITING_ROLES)

    def require_writer(self) -> None:
        if self.read_only:
            message = "this key can only read. Use one with the role publisher."
            raise RefusedError(Code.FORBIDDEN, message)

    def scope(self, named: str = "") -> str:
        """The tenant that it acts for, having named this one or none. It may be ALL_TENANTS."""
        if named and not names.is_tenant(named):
            message = f"{quoted(named)} is not a tenant's name. Use {names.TENANT_RULE}."
            raise RefusedError(Code.INVALID_REQUEST, message)
        if named and self.tenant not in (named, ALL_TENANTS):
            message = f"this login acts for the tenant {quoted(self.tenant)} and no other"
            raise RefusedError(Code.FORBIDDEN, message)
        return self.tenant or named


class _RequestInfo(msgspec.Struct):
    user: str = ""


_read_info: Final = msgspec.json.Decoder(_RequestInfo).decode


@lru_cache(maxsize=65536)
def connection_name(key_id: str, key_hash: str) -> str:
    """What NATS calls a connection that this secret opened. No other caller can work it out."""
    tag = hashlib.sha256(f"connection {key_hash}".encode()).hexdigest()[:32]
    return f"{KEY_USER}{key_id} {tag}"


def key_of_connection(authority: Authority, name: str, at_ms: int) -> ApiKey | None:
    """The reverse of `connection_name`, while that secret counts."""
    if key := authority.keys.get(name.removeprefix(KEY_USER).rpartition(" ")[0]):
        for key_hash in api_keys.hashes_in_force(key, at_ms):
            if hmac.compare_digest(name.encode(), connection_name(key.id, key_hash).encode()):
                return api_keys.find_by_hash(authority, key_hash, at_ms)
    return None


def on_bus(
    authority: Authority, subject: str, headers: Mapping[str, str] | None, sender: str, at_ms: int
) -> Caller:
    """Raise RefusedError if the login has ended.

    Only the subject is beyond a client's control. A client can hide the server's header behind
    its own, so a request counts only if the header has a name that its key alone could know.
    """
    account, public = subjects.split_account(subject)
    if account is None:
        return Caller(ALL_TENANTS, f"bus:{sender[:NAME_CHARS]}")
    tenant = ALL_TENANTS
    if account != subjects.SHARED_KEYS:
        if (found := authority.accounts.get(account)) is None or at_ms < found.account_since:
            raise RefusedError(Code.UNAUTHENTICATED, "this login's tenant has been removed")
        tenant = found.name
        if public in subjects.PLAIN_PUBLISHES:
            return Caller(tenant, f"tenant:{tenant}")
    try:
        name = _read_info((headers or {}).get(REQUEST_INFO, "")).user
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        name = ""
    key = key_of_connection(authority, name, at_ms)
    if key is None or key.tenant != tenant:
        raise RefusedError(
            Code.UNAUTHENTICATED,
            "this login's key has been revoked or rotated, "
            f"or the request has a {REQUEST_INFO} header of its own",
        )
    return Caller.of(key)
