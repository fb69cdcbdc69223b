"""One client of the event stream, with the frames that it has yet to read.

The gateway never waits for a subscriber. One that falls behind loses its backlog and gets the full
state again, so its memory is bounded and it misses only outcomes and alerts.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any, Final

import msgspec

from capward.mesh.base.units import MIB
from capward.mesh.protocol.names import ALL_TENANTS

BACKLOG_BYTES: Final = MIB  # beyond one frame, which may be of any size
QUIET_SECONDS: Final = 5.0  # then a comment is sent, to keep proxies from closing the stream


def frame(kind: str, data: Any) -> bytes:
    """JSON has no raw line breaks, so no text in it can end the frame."""
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), msgspec.json.encode(data))


class Subscriber:
    def __init__(self, kinds: frozenset[str], tenant: str = ALL_TENANTS) -> None:
        self.kinds = kinds
        self.tenant = tenant  # whose outcomes and usage it gets
        self.needs_full_state = set(kinds)
        self._frames: list[bytes] = []
        self._bytes = 0
        self._wake = asyncio.Event()
        self._closed = False

    def offer(self, kind: str, data: bytes) -> None:
        if kind not in self.kinds:
            return
        if self._bytes > BACKLOG_BYTES:
            self._frames, self._bytes, self.needs_full_state = [], 0, set(self.kinds)
        elif kind not in self.needs_full_state:
            self._frames.append(data)
            self._bytes += len(data)
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    async def frames(
        self, full_state: Callable[[str], Iterable[bytes] | None], allowed: Callable[[], bool]
    ) -> AsyncIterator[bytes]:
        """`full_state` gives a kind's present state, or None while that is not known."""
        while not self._closed and allowed():
            self._wake.clear()
            ready, self._frames, self._bytes = self._frames, [], 0
            for kind in sorted(self.needs_full_state):
                if (state := full_state(kind)) is not None:
                    self.needs_full_state.discard(kind)
                    ready.extend(state)
            for data in ready or [b":\n\n"]:
                yield data
            with suppress(TimeoutError):
                async with asyncio.timeout(QUIET_SECONDS):
                    await self._wake.wait()
