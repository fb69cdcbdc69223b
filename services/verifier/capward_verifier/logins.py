"""Wiring for all that concerns logins: the callout, the payload port's checks, and their end."""

from typing import Any

from capward.mesh.api.verifier import CheckWorkerLogin, CloseEndedLogins
from capward.mesh.runtime import process
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward_verifier.auth_callout import AuthCallout
from capward_verifier.authenticator import Authenticator
from capward_verifier.connection_quota import ConnectionQuota
from capward_verifier.connections import Connections
from capward_verifier.ended_logins import EndedLogins
from capward_verifier.settings import Settings
from capward_verifier.worker_logins import WorkerLogins


async def serve(
    service: Service[Settings], registry: RegistryCopy, authenticator: Authenticator, redis: Any
) -> None:
    workers, ended = WorkerLogins(registry, authenticator, redis), None
    if service.settings.callout_key:  # a server without accounts lets everybody in by itself
        nats = await process.connect_system_account(service, service.settings.system_url)
        connections = Connections(nats)
        quota = ConnectionQuota(redis, connections)
        await AuthCallout(service, registry, workers, quota, nats).start()
        ended = EndedLogins(service, registry, connections, workers)
        ended.start()

    async def close_ended(_: CloseEndedLogins) -> None:
        if ended:
            await ended.close_all()

    await service.answer(CheckWorkerLogin, workers.answer)
    await service.answer(CloseEndedLogins, close_ended)
