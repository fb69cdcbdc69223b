"""HTTPS listeners whose routes each take one JSON document and answer with one."""

import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Final

import msgspec
import structlog
import uvicorn
from litestar import Litestar, Request, Response, get, post
from litestar.exceptions import HTTPException
from litestar.handlers import HTTPRouteHandler

from capward.errors import CapwardError, Code
from capward.mesh.base.errors import SetupError
from capward.mesh.base.units import MIB
from capward.mesh.runtime.status import StatusTracker

BODY_BYTES: Final = 8 * MIB  # a review holds an object twice, each of up to 3 MiB
KEEP_ALIVE_SECONDS: Final = 120  # Go's clients close theirs at 90
DRAIN_SECONDS: Final = 10

Route = tuple[type, Callable[[Any], Awaitable[object]]]

log = structlog.get_logger()


def bind(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            dualstack_ipv6=host == "::",
        )
    except OSError as error:
        raise SetupError(f"kube cannot listen on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@asynccontextmanager
async def serve(
    listener: socket.socket,
    context: ssl.SSLContext,
    routes: Mapping[str, Route],
    tracker: StatusTracker,
) -> AsyncIterator[None]:
    """On exit, the requests under way are finished."""

    @get("/readyz")
    async def ready() -> str:
        return "ok"

    failed = partial(_failed, tracker)
    app = Litestar(
        [ready, *(_endpoint(path, *route) for path, route in routes.items())],
        exception_handlers={Exception: failed, HTTPException: failed},
        request_max_body_size=BODY_BYTES,
        openapi_config=None,
        logging_config=None,
    )
    quiet: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False}
    limits: dict[str, Any] = {
        "timeout_keep_alive": KEEP_ALIVE_SECONDS,
        "timeout_graceful_shutdown": DRAIN_SECONDS,
    }
    config = uvicorn.Config(app, lifespan="off", ws="none", server_header=False, **quiet, **limits)
    config.load()
    config.ssl = context
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    try:
        yield
    finally:
        await server.shutdown()


def _endpoint(
    path: str, record: type, answer: Callable[[Any], Awaitable[object]]
) -> HTTPRouteHandler:
    @post(path, status_code=200)
    async def handle(request: Request[Any, Any, Any]) -> Response[bytes]:
        try:
            call: Any = msgspec.json.decode(await request.body(), type=record)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return _json(400, {"Error": f"this is not a request for {path}: {error}"})
        return _json(200, await answer(call))

    return handle


def _failed(
    tracker: StatusTracker, request: Request[Any, Any, Any], error: Exception
) -> Response[bytes]:
    if isinstance(error, HTTPException):
        return _json(error.status_code, {"Error": error.detail})
    if isinstance(error, CapwardError):
        log.warning("not answered", path=request.scope["path"], cause=str(error))
        tracker.refuse(Code.UNAVAILABLE)
        return _json(503, {"Error": str(error)})
    log.error("failed", path=request.scope["path"], exc_info=error)
    tracker.refuse(Code.INTERNAL_ERROR)
    return _json(500, {"Error": "an internal error, which is in the log"})


def _json(status: int, body: object) -> Response[bytes]:
    return Response(msgspec.json.encode(body), status_code=status, media_type="application/json")
