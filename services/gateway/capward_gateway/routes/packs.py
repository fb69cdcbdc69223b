"""Packs. The archive is unpacked here, in memory; the registry installs what was read."""

import asyncio
from typing import Any

import msgspec
from litestar import Request, get, post
from litestar.params import FromPath, JSONBody

from capward.errors import Code, RefusedError
from capward.mesh.api.registry import InstallPack, Pack, UninstallPack
from capward.mesh.base.units import KIB
from capward.mesh.packs import files
from capward.mesh.policy.authority import member
from capward.mesh.protocol.names import quoted
from capward_gateway.access import ADMINS, VIEWERS
from capward_gateway.calls import LARGE_SECONDS, Call
from capward_gateway.parsing import Upload, parse_form
from capward_gateway.routes.config import document_or_empty


class InstallForm(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`bundle` is a tar or tar.gz. `force` does nothing, as minCoreVersion is not checked."""

    bundle: Upload
    upgrade: bool = False
    inactive: bool = False
    force: bool = False
    without_policy: bool = False
    bind_workflow_schemas: bool = False
    dry_run: bool = False


class UninstallBody(msgspec.Struct, frozen=True):
    purge: bool = False


class PackList(msgspec.Struct, frozen=True):
    items: list[dict[str, Any]]


def _view(record: dict[str, Any]) -> dict[str, Any]:
    """Show DISABLED as UNINSTALLED, because Cordum's client does not know the former."""
    return record | {"status": "UNINSTALLED"} if record.get("status") == "DISABLED" else record


async def _installed(call: Call) -> dict[str, Any]:
    return member((await document_or_empty(call, "system", "packs")).get("data"), "installed")


def _read(archive: bytes) -> Pack:
    from capward.mesh.packs import reading  # it brings the schema compiler, which is slow to import

    return reading.read(files.from_archive(archive))


@get("/packs", roles=VIEWERS)
async def list_packs(call: Call) -> PackList:
    """List packs by id, uninstalled ones too."""
    return PackList([_view(record) for _, record in sorted((await _installed(call)).items())])


@get("/packs/{pack_id:str}", roles=VIEWERS, errors=[404])
async def get_pack(call: Call, pack_id: FromPath[str]) -> dict[str, Any]:
    """Read a pack's record."""
    if (record := (await _installed(call)).get(pack_id)) is None:
        raise RefusedError(Code.NOT_FOUND, f"no pack is called {quoted(pack_id)}")
    return _view(record)


@post(
    "/packs/install",
    roles=ADMINS,
    status_code=200,
    errors=[400, 409],
    form=InstallForm,
    request_max_body_size=files.UPLOAD_BYTES + 64 * KIB,
)
async def install_pack(call: Call, request: Request[Any, Any, Any]) -> dict[str, Any]:
    """Install a pack, whole or not at all.

    The answer is its record with `worker_credential`, which has a token only if that is new.
    """
    data = await parse_form(request, InstallForm)
    pack = await asyncio.to_thread(_read, data.bundle)
    options = (data.upgrade, data.inactive, data.without_policy, data.bind_workflow_schemas)
    return await call.ask(
        InstallPack(pack, *options, data.dry_run, actor=call.actor), LARGE_SECONDS
    )


@post(
    "/packs/{pack_id:str}/uninstall",
    roles=ADMINS,
    status_code=200,
    errors=[404, 409],
    body_optional=True,
)
async def uninstall_pack(
    call: Call, pack_id: FromPath[str], data: JSONBody[UninstallBody]
) -> dict[str, Any]:
    """Disable a pack's topics and revoke its credentials. `purge` also removes its schemas."""
    return _view(await call.ask(UninstallPack(pack_id, data.purge, actor=call.actor)))
