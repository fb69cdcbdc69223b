"""Reading a work-queue stream through a standing pull request.

A packet stays in the stream until it is acknowledged, and comes again, to any replica, if
that takes too long. One pull is open at a time, and none while enough is waiting here.
"""

import time
from collections.abc import Iterable
from typing import Final

import msgspec
from nats.aio.msg import Msg

from capward.mesh import streams
from capward.mesh.batching import Backlog
from capward.mesh.bus import Bus, status_of
from capward.mesh.limits import BATCH_ITEMS, MIB
from capward.mesh.streams import NANOSECONDS, Stream

ACK_SECONDS: Final = 5  # how long a dead replica's packets wait for another
PULL_SECONDS: Final = 1
HELD_ITEMS: Final = 2 * BATCH_ITEMS
HELD_BYTES: Final = 16 * MIB
_PULL: Final = msgspec.json.encode(
    {"batch": BATCH_ITEMS, "expires": PULL_SECONDS * NANOSECONDS, "max_bytes": HELD_BYTES}
)


class Arrival(msgspec.Struct, frozen=True, gc=False):
    """A packet as it came off the bus."""

    subject: str
    data: bytes
    at_ms: int  # stream time, or when it reached us
    reply: str = ""
    sequence: int = 0  # 0 unless it is stored in a stream
    behind: int = 0  # how many wait behind it


class Intake:
    def __init__(self, bus: Bus, stream: Stream) -> None:
        self.backlog: Backlog[Arrival] = Backlog()
        self._bus = bus
        self._stream = stream
        self._held: dict[int, int] = {}  # sequence to bytes
        self._inbox = ""
        self._credit = 0
        self._pulled_at = 0.0
        self._broken = False
        self._stopped = False

    async def open(self) -> None:
        await self._ensure()
        self._inbox = self._bus.nats.new_inbox()
        self._subscription = await self._bus.nats.subscribe(self._inbox, cb=self._receive)
        await self._pull()

    async def _ensure(self) -> None:
        stream = self._stream
        await streams.ensure(self._bus, stream)
        config = {
            "durable_name": stream.owner,
            "ack_policy": "explicit",
            "ack_wait": ACK_SECONDS * NANOSECONDS,
            "max_ack_pending": 64 * BATCH_ITEMS,
        }
        streams.checked(
            await self._bus.jetstream(
                f"$JS.API.CONSUMER.DURABLE.CREATE.{stream.name}.{stream.owner}",
                msgspec.json.encode({"stream_name": stream.name, "config": config}),
            )
        )
        self._broken = False

    async def _receive(self, message: Msg) -> None:
        if not message.reply:
            self._credit = 0
            # 408 ends a pull that ran out of time, 409 one that ran out of bytes.
            if status_of(message) == "408" or "MaxBytes" in str(message.headers):
                await self._pull()
            else:
                self._broken = True
            return
        self._credit -= 1
        # $JS.ACK.<stream>.<consumer>.<deliveries>.<sequence>.<consumer sequence>.<time>.<pending>,
        # with a domain and an account in front on some servers.
        parts = message.reply.split(".")
        start = 5 if len(parts) == 9 else 7
        sequence = int(parts[start])
        at_ms, behind = int(parts[start + 2]) // 1_000_000, int(parts[start + 3])
        arrival = Arrival(message.subject, message.data, at_ms, message.reply, sequence, behind)
        if sequence not in self._held and self.backlog.put(arrival):
            self._held[sequence] = len(message.data)
        if self._credit <= 0:
            await self._pull()

    async def _pull(self) -> None:
        if self._credit > 0 or self._stopped or self._broken or not self._bus.nats.is_connected:
            return
        if len(self._held) >= HELD_ITEMS or sum(self._held.values()) >= HELD_BYTES:
            return
        self._credit, self._pulled_at = BATCH_ITEMS, time.monotonic()
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream.name}.{self._stream.owner}"
        await self._bus.nats.publish(subject, _PULL, self._inbox)

    async def ack(self, arrivals: Iterable[Arrival]) -> None:
        """Call only once the effect is stored. Packets that no stream holds are passed over."""
        publish = self._bus.nats.publish
        for arrival in arrivals:
            if arrival.sequence:
                self._held.pop(arrival.sequence, None)
                await publish(arrival.reply)
        await self._pull()

    def release(self, arrival: Arrival) -> None:
        """Let go of a packet that was not dealt with, so that the stream delivers it again."""
        self._held.pop(arrival.sequence, None)

    async def tend(self) -> None:
        """A pull dies silently with its server, and a new server may not have the stream."""
        if self._credit > 0 and time.monotonic() - self._pulled_at > PULL_SECONDS + 0.5:
            self._credit, self._broken = 0, True
        if self._broken:
            await self._ensure()
        await self._pull()

    async def stop(self) -> None:
        """Take no more. What was on its way is in the backlog on return."""
        self._stopped = True
        await self._subscription.drain()
