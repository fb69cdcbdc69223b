"""Reading the evidence stream in order, through a consumer that is replaced after a failure."""

from typing import Final

import msgspec
from nats.aio.subscription import Subscription
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy

from capward.errors import UnavailableError
from capward.mesh.base.units import MIB
from capward.mesh.log.checkpoints import BrokenLogError
from capward.mesh.transport import streams
from capward.mesh.transport.bus import Bus
from capward.mesh.transport.intake import delivery_of, ends_a_pull
from capward.mesh.transport.streams import EVIDENCE, NANOSECONDS
from capward_evidence.index import Batch
from capward_evidence.writers import batch_of

GATHER_SECONDS: Final = 0.1
SILENT_SECONDS: Final = 2.0  # when a pull is this overdue, the reader gives the consumer up
GATHER_MESSAGES: Final = 2048
IDLE_SECONDS: Final = 10  # the server removes a consumer that is not used for this long
_PULL: Final = msgspec.json.encode(
    {"batch": GATHER_MESSAGES, "expires": int(GATHER_SECONDS * NANOSECONDS), "max_bytes": 8 * MIB}
)


async def batch_at(bus: Bus, sequence: int) -> Batch | None:
    message = await streams.message_at(bus, EVIDENCE, sequence)
    return batch_of(message.subject or "", message.data or b"") if message else None


class Reader:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._subscription: Subscription | None = None

    async def close(self) -> None:
        if old := self._subscription:
            self._subscription = None
            await old.unsubscribe()

    async def open(self, start: int, excused: int) -> None:
        """A message up to the sequence `excused` may be missing, and then reads as empty."""
        self._excused = excused
        await self.close()
        config = ConsumerConfig(
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=start,
            ack_policy=AckPolicy.NONE,
            inactive_threshold=IDLE_SECONDS,
            mem_storage=True,
            num_replicas=1,
        )
        consumer = await self._bus.jetstream(lambda js: js.add_consumer(EVIDENCE.name, config))
        self._pull = f"$JS.API.CONSUMER.MSG.NEXT.{EVIDENCE.name}.{consumer.name}"
        self._sequence = start - 1
        self._subscription = await self._bus.nats.subscribe(self._bus.nats.new_inbox())

    async def next(self) -> list[Batch]:
        """What follows the last call, perhaps nothing. After an exception, open it again."""
        assert self._subscription
        batches: list[Batch] = []
        await self._bus.nats.publish(self._pull, _PULL, self._subscription.subject)
        while len(batches) < GATHER_MESSAGES:
            message = await self._subscription.next_msg(GATHER_SECONDS + SILENT_SECONDS)
            if not message.reply:
                if ends_a_pull(message):
                    break
                raise UnavailableError("the evidence consumer is gone")
            delivery = delivery_of(message)
            if delivery.sequence <= self._sequence:
                raise UnavailableError("the evidence consumer has started again")
            for skipped in range(self._sequence + 1, delivery.sequence):
                batches.append(await self._missing(skipped))
            self._sequence = delivery.sequence
            batches.append(batch_of(message.subject, message.data))
        return batches

    async def _missing(self, sequence: int) -> Batch:
        stored = await batch_at(self._bus, sequence)
        if stored or (await streams.state_of(self._bus, EVIDENCE)).first_seq > sequence:
            raise UnavailableError("a delivery from the evidence stream was missed")
        if sequence > self._excused:
            raise BrokenLogError(f"the stream has lost its message {sequence}")
        return Batch("", ())
