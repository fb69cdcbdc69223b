"""Requests that a program on a node makes with its worker token, such as reporting evidence."""

import logging
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Final

from nats.aio.client import Client
from nats.errors import Error as NatsError

from capward.mesh.base.environment import lookup
from capward.mesh.base.errors import SetupError
from capward.mesh.connect import worker_settings
from capward.mesh.connect.connection import Connection, Logins
from capward.mesh.edge.placement import NodeEvidence
from capward.mesh.protocol import names, packets, subjects
from capward.mesh.transport.bus import Bus, call

ANSWER_SECONDS: Final = 30  # longer than the verifier waits for another service


@asynccontextmanager
async def connected(
    environment: Mapping[str, str], log: logging.Logger, *, wait_forever: bool
) -> AsyncIterator[tuple[Client, str, str]]:
    """NATS, the id and the token, from a worker's variables. Redis is not needed."""
    wanted = lookup(environment, "CAPWARD_WORKER_ID")
    token = lookup(environment, "CAPWARD_WORKER_TOKEN")
    if not names.is_credential_id(wanted) or not token:
        raise SetupError("set CAPWARD_WORKER_ID and CAPWARD_WORKER_TOKEN to the node's credential")
    worker_id = worker_settings.own_id(wanted)
    logins = Logins.find("worker", None, "redis://", environment)  # never connected to
    connection = Connection(
        logins, worker_id, log, **worker_settings.nats_login(logins.nats, worker_id, token)
    )
    try:
        await connection.open(wait_forever=wait_forever)
        yield connection.nats, worker_id, token
    finally:
        await connection.close()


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
