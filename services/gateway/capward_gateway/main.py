"""Wiring: the HTTP server runs in the service's own loop, and stops with it."""

from functools import partial
from typing import Final

import uvicorn

from capward.mesh.connect import tls
from capward.mesh.runtime import listening
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import DRAIN_SECONDS, Service
from capward_gateway import grpc_api
from capward_gateway.access import Authenticator
from capward_gateway.app import create_app
from capward_gateway.calls import Gateway
from capward_gateway.events.broadcaster import EventBroadcaster
from capward_gateway.origins import allowed_origins
from capward_gateway.routes.status import read_status
from capward_gateway.settings import Settings
from capward_gateway.sign_in import TokenSigner

# Longer than clients keep an idle connection, so that they never send into one that is closing.
KEEP_ALIVE_SECONDS: Final = 75


async def wire(service: Service[Settings]) -> None:
    # Bound now, to report a taken port at once. It listens only once the API keys are loaded.
    listener = listening.bind(
        service.settings.http_host, service.settings.http_port, "gateway", "CAPWARD_HTTP_PORT"
    )
    service.cleanup.callback(listener.close)
    origins = allowed_origins(service.settings.cors_origins)
    registry = await RegistryCopy.start(service)
    authenticator = Authenticator(registry, TokenSigner(service.settings.nats_url))
    gateway = Gateway(service, registry, authenticator, EventBroadcaster(service, registry))
    gateway.events.start(partial(read_status, gateway))
    if service.settings.grpc_port:
        await grpc_api.serve(gateway)
    config = uvicorn.Config(
        create_app(gateway, origins),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(DRAIN_SECONDS),
    )
    config.load()
    if service.settings.tls_cert:
        config.ssl = tls.server_context(service.settings.tls_cert, service.settings.tls_key)
    # Server.serve() would take over the signals, which belong to the runtime.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    service.cleanup.push_async_callback(server.shutdown)
    service.cleanup.callback(gateway.events.close)  # first: the server waits for open streams
    service.spawn(server.main_loop())
    service.log.info("listening", address=listener.getsockname()[:2])
