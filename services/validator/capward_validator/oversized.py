"""Hearing the plain publishes that are too large for the tenants' stream, to refuse them aloud.

NATS drops those without a word. So the validator also subscribes to the stream's subjects, but only
for so many packets at a time, which the server counts. In a flood it thus misses some, and is not
sent the flood a second time.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final

from nats.errors import Error as NatsError

from capward.errors import Code, Refusal
from capward.mesh.base.times import now_ms
from capward.mesh.base.units import KIB, MIB
from capward.mesh.runtime.service import Service
from capward.mesh.transport.intake import Arrival
from capward.mesh.transport.streams import TENANT_SUBMISSIONS

LISTENERS: Final = 3  # so that there is a subscription while another is renewed
PACKETS: Final = 16  # for each; at 1 MiB they all fit in what NATS buffers for a connection
PACKETS_PER_SECOND: Final = 300  # for each
BYTES_PER_SECOND: Final = 4 * MIB
REFUSAL: Final = Refusal(
    Code.PACKET_TOO_LARGE,
    f"a tenant's packet on sys.job.submit may have {TENANT_SUBMISSIONS.packet_bytes // KIB} KiB. "
    "Put data in the payload, not in labels or env, or submit by request.",
)


async def listen(service: Service, refuse: Callable[[Arrival], Awaitable[None]]) -> None:
    """Hear PACKETS packets, and return when it is time for the next."""
    subscription = await service.bus.nats.subscribe(TENANT_SUBMISSIONS.subjects[0], service.name)
    began, size = time.monotonic(), 0
    try:
        await subscription.unsubscribe(limit=PACKETS)
        for _ in range(PACKETS):
            message = await subscription.next_msg(None)
            size += len(message.data)
            if len(message.data) > TENANT_SUBMISSIONS.packet_bytes:
                await refuse(Arrival(message.subject, message.data, now_ms()))
    finally:
        with suppress(NatsError):
            await subscription.unsubscribe()
    due = began + max(PACKETS / PACKETS_PER_SECOND, size / BYTES_PER_SECOND)
    await asyncio.sleep(due - time.monotonic())
