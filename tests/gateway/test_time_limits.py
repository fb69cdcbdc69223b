"""Connections that leave something unfinished are closed after a stated time."""

import asyncio
import socket
import ssl
from contextlib import suppress

import pytest

from capward_cli.local.ports import LOOPBACK
from capward_gateway.http_server import (
    BODY_BYTES_PER_SECOND,
    IDLE_SECONDS,
    REQUEST_SECONDS,
    HttpServer,
)

WHOLE = b"GET /refused HTTP/1.1\r\nHost: a\r\n\r\n"
SETTLE_SECONDS = 0.05


def post(path):
    return b"POST %s HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n\r\n{" % path


async def app(scope, receive, send):
    while scope["path"] == "/wanted" and (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200})
    if scope["path"] == "/stream":
        while (await receive())["type"] != "http.disconnect":
            pass
    await send({"type": "http.response.body", "body": bytes(2**24 * (scope["path"] == "/large"))})


@pytest.mark.parametrize(
    ("first", "later", "seconds"),
    [
        (b"", b"", REQUEST_SECONDS),
        (b"GET / HTTP/1.1\r\n", b"Host: a\r\n", REQUEST_SECONDS),
        (WHOLE + b"GET", b" /", REQUEST_SECONDS),
        (post(b"/refused"), bytes(5 * BODY_BYTES_PER_SECOND), REQUEST_SECONDS),
        (post(b"/wanted"), b"1", REQUEST_SECONDS),
        (post(b"/wanted"), bytes(5 * BODY_BYTES_PER_SECOND), REQUEST_SECONDS + 5),
        (WHOLE, b"", IDLE_SECONDS),
        (WHOLE.replace(b"refused", b"large"), b"", IDLE_SECONDS),
        (WHOLE.replace(b"refused", b"stream"), b"", None),
    ],
    ids=range(9),
)
async def test_each_wait_for_a_client_has_its_limit(first, later, seconds):
    server, listener = HttpServer(app), socket.create_server((LOOPBACK, 0))
    await server.listen(listener, None)

    async def is_open_at(now):
        await asyncio.sleep(SETTLE_SECONDS)
        await server.close_overdue(now)
        await asyncio.sleep(0)
        return bool(server.server_state.connections)

    with socket.create_connection(listener.getsockname()) as client:
        client.sendall(first)
        await asyncio.sleep(2 * SETTLE_SECONDS)
        assert await is_open_at(0)
        client.sendall(later)
        assert await is_open_at((seconds or 10**6) - 0.5)
        assert await is_open_at((seconds or 10**6) + 0.5) == (seconds is None)
    server.servers[0].close()


async def until_closed(address, data):
    host, _, port = address.rpartition("/")[2].partition(":")
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(data)
    with suppress(ConnectionError):
        await reader.read()
    writer.close()


async def test_300_half_requests_without_a_key_are_closed_on_each_port(mesh):
    halves = [b"", b"GET /api/v1/jobs HTTP/1.1\r\n", post(b"/api/v1/jobs")]
    sent = [until_closed(mesh.connection.api_url, data) for data in halves * 100]
    sent += [until_closed(mesh.connection.grpc_address, d) for d in (b"", b"PRI * HTTP/2.0") * 150]
    secure, listener = HttpServer(app), socket.create_server((LOOPBACK, 0))
    await secure.listen(listener, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    sent.append(until_closed("{}:{}".format(*listener.getsockname()), b"\x16\x03\x01"))
    closing = asyncio.gather(*sent)
    await asyncio.sleep(1)
    assert mesh.http.get("/jobs").status_code == 200
    await asyncio.wait_for(closing, 2 * REQUEST_SECONDS)
    secure.servers[0].close()
