"""How a service is seen from outside: NATS `$SRV` discovery, and a health port."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any, Final

import msgspec
from nats.aio.msg import Msg

from capward import __version__
from capward.mesh import subjects
from capward.mesh.bus import Bus
from capward.mesh.readings import Histogram
from capward.mesh.service import Service
from capward.mesh.settings import SetupError
from capward.mesh.times import now_ms, rfc3339

NAME_PREFIX: Final = "capward-"


class ReplicaStatus(msgspec.Struct, frozen=True):
    """The `data` of a `$SRV.STATS` reply. Counts start at zero with the process."""

    service: str
    id: str
    version: str
    started: str
    waiting_for: list[str]  # empty when it is ready
    counts: dict[str, int]
    refusals: dict[str, int]
    backlog: int = 0  # packets and requests that wait in this replica
    outcomes: dict[str, int] = {}  # dispatcher: admitted jobs that it has ended, by state
    job_seconds: Histogram | None = None  # dispatcher: from admission to outcome


class _Stats(msgspec.Struct):
    data: ReplicaStatus


async def advertise(service: Service) -> None:
    started, name = rfc3339(now_ms()), NAME_PREFIX + service.name

    def describe(verb: str) -> dict[str, Any]:
        if verb == "INFO":
            endpoints = [{"name": each, "subject": each} for each in service.subjects]
            return {"description": f"capward {service.name}", "endpoints": endpoints}
        if verb == "STATS":
            status = ReplicaStatus(
                service.name,
                service.id,
                __version__,
                started,
                service.waiting_for(),
                dict(service.counts),
                dict(service.refusals),
                service.backlog,
                dict(service.outcomes.states),
                service.outcomes.seconds() if service.outcomes.states else None,
            )
            return {"started": started, "endpoints": [], "data": status}
        return {}

    async def respond(verb: str, message: Msg) -> None:
        if subjects.is_inbox(message.reply):
            kind = f"io.nats.micro.v1.{verb.lower()}_response"
            body = {"type": kind, "name": name, "id": service.id, "version": __version__}
            await service.bus.nats.publish(
                message.reply, msgspec.json.encode(body | {"metadata": {}} | describe(verb))
            )

    for verb in ("PING", "INFO", "STATS"):
        for suffix in ("", f".{name}", f".{name}.{service.id}"):
            await service.bus.nats.subscribe(f"$SRV.{verb}{suffix}", cb=partial(respond, verb))


async def survey(bus: Bus, seconds: float = 0.2) -> list[ReplicaStatus]:
    """Every replica that answers within the time."""
    found = []
    with bus.mailbox() as (inbox, replies), suppress(TimeoutError):
        await bus.nats.publish("$SRV.STATS", b"", inbox)
        async with asyncio.timeout(seconds):
            while message := await replies.get():
                with suppress(msgspec.DecodeError):  # somebody else's service
                    found.append(msgspec.json.decode(message.data, type=_Stats).data)
    return found


async def serve_health(service: Service) -> None:
    """`/healthz` answers 200 while the process runs, `/readyz` while it can do its work."""

    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.LimitOverrunError):
            request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 2)
            missing = service.waiting_for() if request.startswith(b"GET /readyz") else []
            status = "503 Service Unavailable" if missing else "200 OK"
            body = f"waiting for {', '.join(missing)}\n" if missing else "ok\n"
            writer.write(f"HTTP/1.0 {status}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        writer.close()

    host, port = service.settings.http_host, service.settings.health_port
    try:
        server = await asyncio.start_server(respond, host, port)
    except OSError as error:
        raise SetupError(f"CAPWARD_HEALTH_PORT {port} cannot be used: {error.strerror}") from None
    service.cleanup.callback(server.close)
