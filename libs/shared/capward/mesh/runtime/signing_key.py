"""The mesh's current signing key, for the two services that sign."""

from capward.errors import UnavailableError
from capward.mesh.api.registry import ReadSigningKey
from capward.mesh.policy.authority import Authority
from capward.mesh.protocol import signing
from capward.mesh.protocol.signing import PrivateKey
from capward.mesh.transport.bus import Bus


class SigningKeyCache:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._held: tuple[str, PrivateKey] | None = None

    async def key(self, authority: Authority) -> tuple[str, PrivateKey]:
        """Its id and itself. It is fetched again only after a rotation."""
        if self._held is None or self._held[0] != authority.signing_keys.current:
            key_id, pem = await self._bus.ask(ReadSigningKey())
            if (key := signing.private_key(pem)) is None:
                raise UnavailableError("the mesh's signing key is damaged. Rotate it.")
            self._held = key_id, key
        return self._held
