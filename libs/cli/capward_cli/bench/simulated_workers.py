"""Many workers in one process. They only shake hands and send heartbeats."""

import asyncio
import os
import time
from itertools import cycle, islice
from typing import Final

import nats

from capward.mesh.protocol import packets, subjects

WORKERS_A_TOPIC: Final = 10
HEARTBEAT_SECONDS: Final = 5  # the CAP SDK's default
POOL: Final = "fleet"


def name_of(number: int) -> str:
    return f"fleet-{number:05}"


def topic_of(number: int) -> str:
    return f"job.fleet.t{number // WORKERS_A_TOPIC}"


def token_of(number: int) -> str:
    return f"token-of-the-benchmark-{number}"


def heartbeat(number: int, **labels: str) -> bytes:
    packet = packets.envelope(name_of(number), "fleet")
    packet.auth_token, body = token_of(number), packet.heartbeat
    body.worker_id, body.pool, body.max_parallel_jobs = packet.sender_id, POOL, 4
    body.labels.update(labels)
    return packet.SerializeToString()


def handshake(number: int) -> bytes:
    packet = packets.envelope(name_of(number), "fleet")
    packet.auth_token, packet.handshake.component_id = token_of(number), packet.sender_id
    packet.handshake.ready_topics.append(topic_of(number))
    return packet.SerializeToString()


async def simulate() -> None:
    size = int(os.environ["CAPWARD_FLEET"])
    bus = await nats.connect(os.environ["NATS_URL"])
    for number in range(size):
        await bus.publish(subjects.HANDSHAKE, handshake(number))
    heartbeats, sent, started = cycle(map(heartbeat, range(size))), 0, time.monotonic()
    while True:
        due = int((time.monotonic() - started) * size / HEARTBEAT_SECONDS)
        for data in islice(heartbeats, min(size, due - sent)):
            await bus.publish(subjects.HEARTBEAT, data)
        sent = due
        await asyncio.sleep(0.02)
