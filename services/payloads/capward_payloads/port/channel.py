"""One connection's bytes, with back-pressure in both directions."""

import asyncio
from typing import Final, cast

from capward.mesh.base.units import KIB, MIB
from capward_payloads.port.resp import CommandReader

READ_AHEAD_BYTES: Final = 64 * KIB  # while earlier commands are being applied
# While replies wait to be read. A client library may send a whole pipeline before it reads any.
BLOCKED_READ_AHEAD_BYTES: Final = 16 * MIB


class Channel(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.commands = CommandReader()
        self.ended = False  # no more is read
        self.lost = False
        self._blocked = False
        self._read_ahead = READ_AHEAD_BYTES
        self._changed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not self.ended:
            self.commands.feed(data)
            if len(self.commands) > self._read_ahead:
                self.transport.pause_reading()
            self._changed.set()

    def eof_received(self) -> bool:
        self.end()
        return self.transport.can_write_eof()  # without TLS, replies can still be sent

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self.end()

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked = False
        self._changed.set()

    def end(self) -> None:
        """The commands that are here are the last."""
        self.ended = True
        self._changed.set()

    @property
    def size(self) -> int:
        """The bytes in its buffers."""
        return len(self.commands) + (0 if self.lost else self.transport.get_write_buffer_size())

    @property
    def blocked(self) -> bool:
        """The peer is behind with reading."""
        return self._blocked and not self.lost

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    async def changed(self) -> None:
        """Wait for more bytes, for room to write, or for the end."""
        self._changed.clear()
        if self.blocked:
            self._read_ahead = BLOCKED_READ_AHEAD_BYTES
        if not self.blocked or len(self.commands) <= self._read_ahead:
            self.transport.resume_reading()
        await self._changed.wait()
        self._read_ahead = READ_AHEAD_BYTES

    async def close(self) -> None:
        """Return once all that was written has been sent."""
        self.end()
        if not self.lost:
            self.transport.close()
        while not self.lost:
            self._changed.clear()
            await self._changed.wait()
