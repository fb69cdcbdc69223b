"""The registry as code, and imports. Each is one write; `dry_run` says what it would do."""

from typing import Any, Final

import msgspec

from capward.mesh.api.registry import (
    ApplyDeclaration,
    ExportDeclaration,
    ImportCordum,
    ImportPools,
    Step,
)
from capward.mesh.base.units import MIB
from capward_gateway.access import ADMINS, VIEWERS
from capward_gateway.parsing import DryRun, Filter
from capward_gateway.routing import LARGE_SECONDS, Call, Routes

LARGE_BYTES: Final = 32 * MIB

routes = Routes()


class Steps(msgspec.Struct, frozen=True):
    """An action is create, update, unchanged, remove, keep (it is left as it is here) or skip."""

    steps: list[Step]


class ExportQuery(msgspec.Struct, frozen=True):
    owner: Filter = "export"


class CordumBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`documents` by their Redis keys, and `schemas` by id."""

    documents: dict[str, dict[str, Any]]
    schemas: dict[str, Any] = {}
    without_policy: bool = False


class PoolsBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`map` is the content of a pools.yaml."""

    map: dict[str, Any]
    add_missing: bool = False


@routes.add("POST", "/apply", ADMINS, 409, body_bytes=LARGE_BYTES)
async def apply_declaration(call: Call, query: DryRun, body: dict[str, Any]) -> Steps:
    """Apply a declaration, whole or not at all."""
    return Steps(
        await call.ask(ApplyDeclaration(body, query.dry_run, actor=call.actor), LARGE_SECONDS)
    )


@routes.add("GET", "/export", VIEWERS)
async def export_declaration(call: Call, query: ExportQuery) -> dict[str, Any]:
    """Read the schemas, pools, topics and flags as a declaration."""
    return await call.ask(ExportDeclaration(query.owner))


@routes.add("POST", "/import/cordum", ADMINS, 409, body_bytes=LARGE_BYTES)
async def import_cordum(call: Call, query: DryRun, body: CordumBody) -> Steps:
    """Copy a Cordum deployment's documents and schemas."""
    parts = (body.documents, body.schemas, body.without_policy, query.dry_run)
    return Steps(await call.ask(ImportCordum(*parts, actor=call.actor), LARGE_SECONDS))


@routes.add("POST", "/import/pools", ADMINS, 409)
async def import_pools(call: Call, query: DryRun, body: PoolsBody) -> Steps:
    """Store a legacy map of topics to pools. It fills the topic registry only if that is empty."""
    command = ImportPools(body.map, body.add_missing, query.dry_run, actor=call.actor)
    return Steps(await call.ask(command, LARGE_SECONDS))
