"""Config documents, the three flags among them."""

import hashlib
from typing import Annotated, Any, Final, Literal

import msgspec
from litestar import get, post, put
from litestar.params import FromQuery, JSONBody, QueryParameter, RawBody

from capward.errors import Code, RefusedError
from capward.mesh.api.registry import PatchConfig, ReadConfig
from capward.mesh.policy import authority
from capward.mesh.protocol.payloads import parse_json
from capward_gateway.access import ADMINS, VIEWERS, require
from capward_gateway.calls import Call
from capward_gateway.parsing import Filter, parse_body

Scope = Literal["system", "org", "team", "workflow", "step"]

_ADMINS_ONLY: Final = (authority.WORKERS, authority.KEYS)


class ConfigBody(msgspec.Struct, frozen=True):
    """An object with none of `scope`, `scope_id` and `data` is the data of system/default."""

    scope: Scope | None = None
    scope_id: str | None = None
    data: dict[str, Any] | None = None
    meta: dict[str, str] | None = None


class _WithData(msgspec.Struct, frozen=True):
    data: dict[str, Any]


@get("/config", roles=VIEWERS, errors=[404])
async def get_config(
    call: Call,
    *,
    config_scope: Annotated[Scope, QueryParameter(name="scope")] = "system",
    scope_id: Filter = authority.DEFAULT,
    envelope: FromQuery[bool] = False,
) -> dict[str, Any]:
    """Read a document's `data`, or with `envelope=true` all of it.

    Only admins read system/workers and system/api_keys, and nobody their hashes.
    """
    if config_scope == "system" and scope_id.strip().lower() in _ADMINS_ONLY:
        require(call.key, ADMINS)
    document = await call.ask(ReadConfig(config_scope, scope_id))
    return document if envelope else document.get("data") or {}


@get("/config/effective", roles=VIEWERS)
async def get_effective_config(
    call: Call,
    *,
    org_id: Filter = "",
    team_id: Filter = "",
    workflow_id: Filter = "",
    step_id: Filter = "",
) -> dict[str, Any]:
    """Read system/default, with the named scopes' top-level keys laid over it."""
    narrower = {"org": org_id, "team": team_id, "workflow": workflow_id, "step": step_id}
    scopes = {"system": authority.DEFAULT} | {k: v for k, v in narrower.items() if v}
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


@post("/config", roles=ADMINS, status_code=204, errors=[409])
async def set_config(call: Call, data: JSONBody[ConfigBody], body: RawBody) -> None:
    """Set a document's top-level keys and keep the others. system/default merges deeply."""
    await _patch(call, data, body)


@put("/config", roles=ADMINS, status_code=204, errors=[409])
async def put_config(call: Call, data: JSONBody[ConfigBody], body: RawBody) -> None:
    """The same as POST."""
    await _patch(call, data, body)


async def _patch(call: Call, body: ConfigBody, text: bytes) -> None:
    whole = parse_json(text, "the body")
    if body.scope is None and body.scope_id is None and body.data is None:
        data, meta = whole, None
    else:
        data, meta = parse_body(text, _WithData).data, body.meta
    scope, scope_id = body.scope or "system", body.scope_id or authority.DEFAULT
    await call.ask(PatchConfig(scope, scope_id, data, meta, actor=call.actor))
