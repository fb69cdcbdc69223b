"""The keys with which the mesh signs for workers in CAP's trust mode."""

import msgspec

from capward.mesh.api.registry import RotateSigningKey
from capward.mesh.policy.authority import SCHEDULER_ID
from capward_gateway.access import ADMINS, EVERYONE
from capward_gateway.routing import Call, Routes

routes = Routes()


class Trust(msgspec.Struct, frozen=True):
    """Pin all of `keys` (id to PEM): `current` signs now, and the other after the next rotation."""

    scheduler_id: str
    keys: dict[str, str]
    current: str
    rotated_at: str


@routes.add("GET", "/trust", (*EVERYONE, "worker"))
async def get_trust(call: Call) -> Trust:
    """Read the mesh's sender id and public keys."""
    ring = (await call.gateway.registry.confirmed()).signing_keys
    return Trust(SCHEDULER_ID, ring.public, ring.current, ring.rotated_at)


@routes.add("POST", "/trust/rotate", ADMINS)
async def rotate_trust(call: Call) -> Trust:
    """Sign with the next key from now on, destroy the current one, and publish a new next."""
    await call.ask(RotateSigningKey(actor=call.actor))
    return await get_trust(call)
