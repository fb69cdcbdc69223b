"""A service's health port: liveness, readiness and its own metrics. It takes no key."""

import asyncio
from contextlib import suppress
from http import HTTPStatus
from typing import Final

from capward.mesh.base.errors import SetupError
from capward.mesh.runtime.status import StatusTracker

REQUEST_SECONDS: Final = 2.0


def _answer(service: StatusTracker, method: str, path: str) -> tuple[HTTPStatus, bytes]:
    if path not in ("/healthz", "/readyz", "/metrics"):
        return HTTPStatus.NOT_FOUND, b"try /healthz, /readyz or /metrics\n"
    if method not in ("GET", "HEAD"):
        return HTTPStatus.METHOD_NOT_ALLOWED, b"use GET\n"
    if path == "/metrics":
        # Imported here, because most processes are never scraped.
        from prometheus_client import generate_latest

        from capward.mesh.runtime.metrics import ReplicaCollector

        return HTTPStatus.OK, generate_latest(ReplicaCollector([service.status()]))
    if path == "/readyz" and (missing := service.waiting_for()):
        return HTTPStatus.SERVICE_UNAVAILABLE, f"waiting for {', '.join(missing)}\n".encode()
    return HTTPStatus.OK, b"ok\n"


async def serve(service: StatusTracker, host: str, port: int) -> asyncio.Server:
    """`/healthz` answers 200 while the event loop turns, `/readyz` while it can do its work."""

    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.LimitOverrunError):
            request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), REQUEST_SECONDS)
            method, _, rest = request.decode("latin-1").partition(" ")
            status, body = _answer(service, method, rest.partition(" ")[0].partition("?")[0])
            head = (
                f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
                "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n\r\n"
            )
            writer.write(head.encode() + (b"" if method == "HEAD" else body))
        writer.close()

    try:
        return await asyncio.start_server(respond, host, port)
    except OSError as error:
        raise SetupError(f"CAPWARD_HEALTH_PORT {port} cannot be used: {error.strerror}") from None
