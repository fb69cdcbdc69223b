"""A service's copy of authority, against the real registry."""

import nats

from capward.mesh import subjects
from capward.mesh.bus import Bus
from capward.mesh.replica import Replica
from capward.mesh.service import Service
from capward.mesh.settings import Settings
from tests.support.actors import unique
from tests.support.mesh import eventually


class Forgetful(Replica):
    """Never hears a change, only the revision that is announced twice a second."""

    async def _hear(self, news):
        if news.changes is None:
            await super()._hear(news)


async def test_a_revocation_arrives_even_if_its_announcement_is_lost(scene, mesh):
    url = mesh.service_env("gateway")["CAPWARD_NATS_URL"]
    link = await nats.connect(url, inbox_prefix=subjects.inbox_prefix("gateway"))
    scene.stack.push_async_callback(link.close)
    service = Service("gateway", Settings(), Bus(link, "test"))
    scene.stack.push_async_callback(service.drain)
    await service.bus.open()
    replica, name = await Forgetful.start(service), unique("worker")
    scene.credential(name)
    assert not (await replica.confirmed()).credentials[name].revoked_at
    scene.revoke(name)
    await eventually(lambda: replica.authority.credentials[name].revoked_at)
