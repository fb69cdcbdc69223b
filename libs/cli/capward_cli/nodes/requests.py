"""Requests that a program on a node makes with its worker token, such as reporting evidence."""

import secrets
from contextlib import suppress
from typing import Any, Final

from nats.aio.client import Client
from nats.errors import Error as NatsError

from capward.mesh.edge.placement import NodeEvidence
from capward.mesh.protocol import packets, subjects
from capward.mesh.transport.bus import Bus, call

ANSWER_SECONDS: Final = 30  # longer than the verifier waits for another service


async def ask(nats: Client, subject: str, worker_id: str, token: str, body: Any) -> bytes:
    """The answer's JSON. Raise RefusedError or UnavailableError."""
    packet = packets.envelope(worker_id, secrets.token_hex(16))
    packet.auth_token = token
    packet.mesh.CopyFrom(call(type(body).__name__, body))
    bus = Bus(nats, worker_id)
    replies = await bus.open()
    try:
        return (await bus.exchange(subject, packet.SerializeToString(), ANSWER_SECONDS)).call.body
    finally:
        with suppress(NatsError):
            await replies.unsubscribe()


async def report(nats: Client, worker_id: str, token: str, evidence: NodeEvidence) -> None:
    """Return once the evaluator has stored it."""
    await ask(nats, subjects.NODE_EVIDENCE, worker_id, token, evidence)
