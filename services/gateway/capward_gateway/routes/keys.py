"""API keys. A key is shown once, when it is created. Its hash is never shown."""

import msgspec
from litestar import delete, get, post
from litestar.params import FromPath, JSONBody

from capward.mesh.api.registry import IssueKey, KeyIssued, RevokeKey
from capward.mesh.policy.records import Role
from capward_gateway.access import ADMINS
from capward_gateway.calls import Call


class KeyBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    role: Role


class Key(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    role: Role
    created_at: str
    revoked_at: str | None = None


class KeyList(msgspec.Struct, frozen=True):
    items: list[Key]


@get("/keys", roles=ADMINS)
async def list_keys(call: Call) -> KeyList:
    """List API keys by name, revoked ones included."""
    keys = (await call.gateway.registry.confirmed()).keys.values()
    ordered = sorted(keys, key=lambda key: (key.name, key.created_at))
    return KeyList(msgspec.convert(ordered, list[Key], from_attributes=True))


@post("/keys", roles=ADMINS, status_code=201, errors=[409])
async def issue_key(call: Call, data: JSONBody[KeyBody]) -> KeyIssued:
    """Create an API key. It is shown only here."""
    return await call.ask(IssueKey(data.name, data.role, actor=call.actor))


@delete("/keys/{key_id:path}", roles=ADMINS, errors=[404, 409])
async def revoke_key(call: Call, key_id: FromPath[str]) -> None:
    """Revoke an API key by its id or name."""
    await call.ask(RevokeKey(key_id, actor=call.actor))
