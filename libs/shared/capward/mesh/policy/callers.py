"""Who is calling, and for which tenant. The login says so, and no field of a request does."""

from collections.abc import Mapping
from typing import Final

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.policy.authority import Authority
from capward.mesh.policy.records import ApiKey
from capward.mesh.protocol import names, subjects
from capward.mesh.protocol.limits import NAME_CHARS
from capward.mesh.protocol.names import ALL_TENANTS, quoted

REQUEST_INFO: Final = "Nats-Request-Info"  # what the server says of a request's sender
KEY_USER: Final = "key:"  # a key's connection is named so, then its id, a space and a fingerprint


class Caller(msgspec.Struct, frozen=True, omit_defaults=True):
    tenant: str  # or ALL_TENANTS
    actor: str  # as the evidence names it
    topics: tuple[str, ...] = ()  # the patterns on which it may submit; with none, all

    @classmethod
    def of(cls, key: ApiKey) -> "Caller":
        return cls(key.tenant, f"key:{key.name}", key.topics)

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


def on_bus(
    authority: Authority, subject: str, headers: Mapping[str, str] | None, sender: str, at_ms: int
) -> Caller:
    """Raise RefusedError if the login has ended. A stream keeps no `headers`, so pass None."""
    account, _ = subjects.split_account(subject)
    info = headers.get(REQUEST_INFO) if headers else None
    user = msgspec.json.decode(info, type=_RequestInfo).user if info else ""
    tenant = ALL_TENANTS
    if account is not None:
        if (found := authority.accounts.get(account)) is None or at_ms < found.account_since:
            raise RefusedError(Code.UNAUTHENTICATED, "this login's tenant has been removed")
        tenant = found.name
    if not user.startswith(KEY_USER):
        return Caller(tenant, f"tenant:{tenant}" if tenant else f"bus:{sender[:NAME_CHARS]}")
    key = authority.keys.get(user.removeprefix(KEY_USER).partition(" ")[0])
    if key is None or key.revoked_at or key.tenant != tenant:
        raise RefusedError(Code.UNAUTHENTICATED, "this login's key has been revoked")
    return Caller.of(key)
