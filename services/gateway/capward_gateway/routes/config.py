"""Config documents, the three flags among them."""

import hashlib
from typing import Any, Final, Literal

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.api.registry import PatchConfig, ReadConfig
from capward.mesh.policy import authority
from capward.mesh.protocol.payloads import parse_json
from capward_gateway.access import ADMINS, VIEWERS, require
from capward_gateway.parsing import Filter, parse_body
from capward_gateway.routing import Call, Routes

Scope = Literal["system", "org", "team", "workflow", "step"]

_ADMINS_ONLY: Final = (authority.WORKERS, authority.KEYS)

routes = Routes()


class ConfigQuery(msgspec.Struct, frozen=True):
    scope: Scope = "system"
    scope_id: Filter = authority.DEFAULT
    envelope: bool = False


class EffectiveQuery(msgspec.Struct, frozen=True):
    org_id: Filter = ""
    team_id: Filter = ""
    workflow_id: Filter = ""
    step_id: Filter = ""


class ConfigBody(msgspec.Struct, frozen=True):
    """An object with none of `scope`, `scope_id` and `data` is the data of system/default."""

    scope: Scope | None = None
    scope_id: str | None = None
    data: dict[str, Any] | None = None
    meta: dict[str, str] | None = None


class _Addressed(msgspec.Struct, frozen=True):
    data: dict[str, Any]


@routes.add("GET", "/config", VIEWERS, 404)
async def get_config(call: Call, query: ConfigQuery) -> dict[str, Any]:
    """Read a document's `data`, or with `envelope=true` all of it.

    Only admins read system/workers and system/api_keys, and nobody their hashes.
    """
    if query.scope == "system" and query.scope_id.strip().lower() in _ADMINS_ONLY:
        require(call.key, ADMINS)
    document = await call.ask(ReadConfig(query.scope, query.scope_id))
    return document if query.envelope else document.get("data") or {}


@routes.add("GET", "/config/effective", VIEWERS)
async def get_effective_config(call: Call, query: EffectiveQuery) -> dict[str, Any]:
    """Read system/default, with the named scopes' top-level keys laid over it."""
    scopes = {"system": authority.DEFAULT} | {
        name.removesuffix("_id"): value
        for name, value in msgspec.structs.asdict(query).items()
        if value
    }
    data, revisions = dict[str, Any](), []
    for scope, scope_id in scopes.items():
        document = await document_or_empty(call, scope, scope_id)
        data |= document.get("data") or {}
        revisions.append(f"{scope}:{document.get('revision', 0)}")
    digest = hashlib.sha256(msgspec.json.encode(data, order="sorted")).hexdigest()
    return {"version": "|".join(revisions), "hash": digest, "data": data}


async def document_or_empty(call: Call, scope: str, scope_id: str) -> dict[str, Any]:
    try:
        return await call.ask(ReadConfig(scope, scope_id))
    except RefusedError as error:
        if error.code != Code.NOT_FOUND:
            raise
    return {}


@routes.add("POST", "/config", ADMINS, 409)
async def set_config(call: Call, body: ConfigBody) -> None:
    """Set a document's top-level keys and keep the others. system/default merges deeply."""
    whole = parse_json(call.data, "the body")
    if body.scope is None and body.scope_id is None and body.data is None:
        data, meta = whole, None
    else:
        data, meta = parse_body(call.data, _Addressed).data, body.meta
    scope, scope_id = body.scope or "system", body.scope_id or authority.DEFAULT
    await call.ask(PatchConfig(scope, scope_id, data, meta, actor=call.actor))


@routes.add("PUT", "/config", ADMINS, 409)
async def put_config(call: Call, body: ConfigBody) -> None:
    """The same as POST."""
    await set_config(call, body)
