"""The HTTP server: uvicorn, with a time limit on everything that a client can leave unfinished.

uvicorn alone limits only the silence after an answer, which a single byte ends.
"""

import asyncio
import socket
import ssl
import time
from typing import Final

import h11
import uvicorn
from litestar.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from capward.mesh.base.units import KIB
from capward.mesh.runtime.service import DRAIN_SECONDS

REQUEST_SECONDS: Final = 10  # for each of a TLS handshake, a request's headers, and its body
BODY_BYTES_PER_SECOND: Final = 4 * KIB  # a body that is wanted gets a second more for each of these
# Longer than clients keep an idle connection, so that they never send into one that is closing.
IDLE_SECONDS: Final = 75  # also for an answer of which the client reads nothing
SWEEP_SECONDS: Final = 0.5


class _TimedConnection(H11Protocol):
    _received = 0  # bytes
    _awaited: object = None  # what the client owed at the last sweep
    _since = 0.0, 0  # the time and `_received` when that began

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def is_overdue(self, now: float) -> bool:
        what, seconds = self._wait()
        if (self.cycle, what) != self._awaited:
            self._awaited, self._since = (self.cycle, what), (now, self._received)
        began, received = self._since
        if what == "body":
            seconds += (self._received - received) / BODY_BYTES_PER_SECOND
        return now - began > seconds

    def _wait(self) -> tuple[str, float]:
        """What the client owes, and how long it may take."""
        if self.conn.their_state is h11.SEND_BODY:
            return "refused body" if self.cycle.response_complete else "body", REQUEST_SECONDS
        if unsent := self.transport.get_write_buffer_size():
            return f"a read of {unsent} bytes", IDLE_SECONDS
        if self.cycle is None or (self.cycle.response_complete and self.conn.trailing_data[0]):
            return "headers", REQUEST_SECONDS
        if self.cycle.response_complete:
            return "another request", IDLE_SECONDS
        return "nothing", float("inf")


class HttpServer(uvicorn.Server):
    """`serve()` is not used: it would take over the signals, which belong to the runtime."""

    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=int(DRAIN_SECONDS),
        )
        config.load()
        super().__init__(config)
        self.lifespan = config.lifespan_class(config)

    async def listen(self, listener: socket.socket, context: ssl.SSLContext | None) -> None:
        await self.startup([])  # uvicorn has no setting for the handshake's time
        server = await asyncio.get_running_loop().create_server(
            lambda: _TimedConnection(self.config, self.server_state, self.lifespan.state),
            sock=listener,
            backlog=self.config.backlog,
            ssl=context,
            ssl_handshake_timeout=REQUEST_SECONDS if context else None,
        )
        self.servers.append(server)

    async def close_overdue(self, now: float | None = None) -> None:
        """To be called every SWEEP_SECONDS."""
        now = time.monotonic() if now is None else now
        for connection in list(self.server_state.connections):
            if isinstance(connection, _TimedConnection) and connection.is_overdue(now):
                connection.transport.abort()
