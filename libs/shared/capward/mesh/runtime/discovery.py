"""NATS `$SRV` discovery: answering PING, INFO and STATS, and asking every replica for STATS."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any, Final

import msgspec
from nats.aio.msg import Msg

from capward import __version__
from capward.mesh.protocol import subjects
from capward.mesh.runtime.service import Service
from capward.mesh.runtime.status import ReplicaStatus
from capward.mesh.transport.bus import Bus

NAME_PREFIX: Final = "capward-"


class _Stats(msgspec.Struct):
    data: ReplicaStatus


async def advertise(service: Service) -> None:
    """Answer `$SRV` requests for this replica from now on."""
    name = NAME_PREFIX + service.name

    def describe(verb: str) -> dict[str, Any]:
        if verb == "INFO":
            endpoints = [{"name": each, "subject": each} for each in service.subjects]
            return {"description": f"capward {service.name}", "endpoints": endpoints}
        if verb == "STATS":
            return {"started": service.started, "endpoints": [], "data": service.status()}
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
    """The status of every replica that answers within the time."""
    found = []
    with bus.mailbox() as (inbox, replies), suppress(TimeoutError):
        await bus.nats.publish("$SRV.STATS", b"", inbox)
        async with asyncio.timeout(seconds):
            while message := await replies.get():
                with suppress(msgspec.DecodeError):  # somebody else's service
                    found.append(msgspec.json.decode(message.data, type=_Stats).data)
    return found
