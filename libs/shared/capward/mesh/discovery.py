"""How a service is seen from outside: NATS `$SRV` discovery."""

import asyncio
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Final

import msgspec
from nats.aio.msg import Msg

from capward import __version__
from capward.mesh import subjects
from capward.mesh.bus import Bus
from capward.mesh.readings import Histogram
from capward.mesh.service import Service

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
    cpu_seconds: float = 0
    memory_bytes: int | None = None  # resident; known only on Linux


class _Stats(msgspec.Struct):
    data: ReplicaStatus


def report_on(service: Service) -> ReplicaStatus:
    return ReplicaStatus(
        service.name,
        service.id,
        __version__,
        service.started,
        service.waiting_for(),
        dict(service.counts),
        dict(service.refusals),
        service.backlog,
        dict(service.outcomes.states),
        service.outcomes.seconds() if service.name == "dispatcher" else None,
        round(time.process_time(), 3),
        _resident_bytes(),
    )


def _resident_bytes() -> int | None:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None


async def advertise(service: Service) -> None:
    name = NAME_PREFIX + service.name

    def describe(verb: str) -> dict[str, Any]:
        if verb == "INFO":
            endpoints = [{"name": each, "subject": each} for each in service.subjects]
            return {"description": f"capward {service.name}", "endpoints": endpoints}
        if verb == "STATS":
            return {"started": service.started, "endpoints": [], "data": report_on(service)}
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
