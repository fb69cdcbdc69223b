"""The payloads service's wiring."""

from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward_payloads.settings import Settings


async def wire(service: Service[Settings]) -> None:
    await RegistryCopy.start(service)
