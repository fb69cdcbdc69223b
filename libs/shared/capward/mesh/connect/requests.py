"""Asking the mesh until it answers. Every request must be safe to repeat."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Final

from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError

from capward.errors import Code, UnavailableError
from capward.mesh.base.tasks import end
from capward.mesh.connect.connection import RETRY_SECONDS, Connection
from capward.mesh.protocol import packets
from capward.wire import mesh_pb2

ATTEMPT_SECONDS: Final = 10.0
REPEAT_SECONDS: Final = 2.0  # a request is lost without an error if its receiver crashes


async def request(
    connection: Connection,
    subject: str,
    data: bytes,
    seconds: float,
    on_doubt: Callable[[], None] = lambda: None,
) -> mesh_pb2.Mesh:
    """Ask until the mesh answers, or the time is up.

    `on_doubt` is called for each copy that may have taken effect, and whose answer is not the one
    returned. This is on each job's path, where tenacity would add 50 microseconds.
    """
    deadline = time.monotonic() + seconds
    cause = "NATS is not connected"
    while time.monotonic() < deadline:
        connection.check(subject)
        if connection.nats.is_connected:
            cause = "the mesh did not answer"
            try:
                reply = await _reply_to_latest(connection, subject, data, deadline, on_doubt)
            except NoRespondersError:
                pass
            except NatsError:
                on_doubt()
            else:
                mesh = packets.parse(reply.data).mesh
                if not mesh.HasField("refusal"):
                    return mesh
                if mesh.refusal.code != Code.UNAVAILABLE:
                    raise packets.refused_from_wire(mesh.refusal)
                on_doubt()
                cause = mesh.refusal.message
        await asyncio.sleep(RETRY_SECONDS)
    raise UnavailableError(f"{cause}, for {seconds:g} s")


async def _reply_to_latest(
    connection: Connection, subject: str, data: bytes, deadline: float, on_doubt: Callable[[], None]
) -> Msg:
    """Repeat the request until any copy is answered.

    Only the latest one's reply counts: after an earlier refusal, a repeat may still be admitted.
    """
    tries: list[asyncio.Task[Msg]] = []
    try:
        while connection.nats.is_connected and (left := deadline - time.monotonic()) > 0:
            asking = connection.nats.request(subject, data, min(left, ATTEMPT_SECONDS))
            tries.append(latest := asyncio.create_task(asking))
            repeat_at = time.monotonic() + REPEAT_SECONDS
            while not latest.done() and (pause := repeat_at - time.monotonic()) > 0:
                either: list[asyncio.Future[Any]] = [latest, connection.next_refusal]
                await asyncio.wait(either, timeout=pause, return_when="FIRST_COMPLETED")
                connection.check(subject)
            if latest.done() or any(each.done() and not each.exception() for each in tries):
                return await tries.pop()
            on_doubt()
            tries = [each for each in tries if not each.done()]
        raise NatsError
    finally:
        if tries:
            await end(tries)
