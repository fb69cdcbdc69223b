"""A service's copy of authority, against the real registry."""

import nats

from capward.mesh.protocol import subjects
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.mesh.runtime.settings import ServiceSettings
from capward.mesh.transport.bus import Bus
from tests.support.actors import unique
from tests.support.mesh import eventually


class Forgetful(RegistryCopy):
    """Never hears a change, only the revision that is announced twice a second."""

    async def _hear(self, news):
        if news.changes is None:
            await super()._hear(news)


async def test_a_revocation_arrives_even_if_its_announcement_is_lost(scene, mesh):
    url = mesh.service_env("gateway")["CAPWARD_NATS_URL"]
    link = await nats.connect(url, inbox_prefix=subjects.inbox_prefix("gateway"))
    scene.stack.push_async_callback(link.close)
    service = Service("gateway", ServiceSettings(), Bus(link, "test"))
    scene.stack.push_async_callback(service.drain)
    await service.bus.open()
    registry, name = await Forgetful.start(service), unique("worker")
    scene.credential(name)
    assert not (await registry.confirmed()).credentials[name].revoked_at
    scene.revoke(name)
    await eventually(lambda: registry.authority.credentials[name].revoked_at)
