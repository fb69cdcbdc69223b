"""The keys with which the mesh signs for workers in CAP's trust mode."""

import msgspec
from litestar import get, post

from capward.mesh.api.registry import RotateSigningKey
from capward.mesh.policy.authority import SCHEDULER_ID
from capward_gateway.access import ADMINS, READERS
from capward_gateway.calls import Call


class Trust(msgspec.Struct, frozen=True):
    """Pin all of `keys` (id to PEM): `current` signs now, and the other after the next rotation."""

    scheduler_id: str
    keys: dict[str, str]
    current: str
    rotated_at: str


@get("/trust", roles=(*READERS, "worker"), confined=True)
async def get_trust(call: Call) -> Trust:
    """Read the mesh's sender id and public keys."""
    return await _read(call)


async def _read(call: Call) -> Trust:
    keys = (await call.gateway.registry.confirmed()).signing_keys
    return Trust(SCHEDULER_ID, keys.public, keys.current, keys.rotated_at)


@post("/trust/rotate", roles=ADMINS, status_code=200)
async def rotate_trust(call: Call) -> Trust:
    """Sign with the next key from now on, destroy the current one, and publish a new next."""
    await call.ask(RotateSigningKey(actor=call.actor))
    return await _read(call)
