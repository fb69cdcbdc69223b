"""API keys. A key is in one answer only, and its hash in none."""

import msgspec

from capward.mesh.api.registry import IssueKey, KeyIssued, RevokeKey
from capward.mesh.policy.records import Role
from capward_gateway.access import ADMINS
from capward_gateway.routing import Call, Routes

routes = Routes()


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


@routes.add("GET", "/keys", ADMINS)
async def list_keys(call: Call) -> KeyList:
    """List API keys by name, revoked ones included."""
    keys = (await call.gateway.registry.confirmed()).keys.values()
    ordered = sorted(keys, key=lambda key: (key.name, key.created_at))
    return KeyList(msgspec.convert(ordered, list[Key], from_attributes=True))


@routes.add("POST", "/keys", ADMINS, 409, success=201)
async def issue_key(call: Call, body: KeyBody) -> KeyIssued:
    """Create an API key. It is shown only here."""
    return await call.ask(IssueKey(body.name, body.role, actor=call.actor))


@routes.add("DELETE", "/keys/{key_id:path}", ADMINS, 404, 409)
async def revoke_key(call: Call, key_id: str) -> None:
    """Revoke an API key by its id or name."""
    await call.ask(RevokeKey(key_id, actor=call.actor))
