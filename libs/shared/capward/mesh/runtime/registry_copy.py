"""A service's copy of authority, kept current by the registry's announcements.

The copy is usable only while the registry has confirmed it recently and nothing newer is
known to exist. Otherwise `current` raises, and the service holds its work.
"""

import asyncio
import time
from collections.abc import Callable

from nats.aio.msg import Msg

from capward.errors import RefusedError, UnavailableError
from capward.mesh.api.registry import AuthorityAnnounced, ReadAuthority, ReadRevision
from capward.mesh.base.times import now_ms
from capward.mesh.policy import callers
from capward.mesh.policy.authority import Authority, Change, Revision
from capward.mesh.policy.callers import Caller
from capward.mesh.runtime.service import Service

# Called after each change, with None when everything was read again.
Listener = Callable[[list[Change] | None], None]

CONFIRM_SECONDS = 2.0


class RegistryCopy:
    def __init__(self, service: Service) -> None:
        self.authority = Authority()
        self.revision = Revision()
        self._bus = service.bus
        self._patience = service.settings.authority_seconds
        self._confirmed_at = float("-inf")
        self._behind = asyncio.Event()
        self._reading = asyncio.Lock()
        self._asking = asyncio.Lock()
        self._answer = float("-inf"), Revision()
        self._listeners: list[Listener] = []

    @classmethod
    async def start(cls, service: Service) -> "RegistryCopy":
        """Return once the first copy is in."""
        registry = cls(service)
        await service.bus.listen(AuthorityAnnounced, registry._hear)
        await service.retry_outages(registry._read_all)
        service.repeat(registry._catch_up, 0)
        service.ready_when("authority", lambda: registry.usable)
        return registry

    def on_change(self, listener: Listener) -> None:
        self._listeners.append(listener)

    @property
    def usable(self) -> bool:
        return time.monotonic() - self._confirmed_at < self._patience and not self._behind.is_set()

    async def current(self) -> Authority:
        """Authority to act on, or UnavailableError."""
        return self.authority if self.usable else await self.confirmed()

    async def caller_of(self, request: Msg, sender: str) -> Caller:
        """Who has sent a request on the bus. Raise RefusedError if that login has ended."""
        login = request.subject, request.headers, sender, now_ms()
        try:
            return callers.on_bus(await self.current(), *login)
        except RefusedError:  # its key may have been issued a moment ago
            return callers.on_bus(await self.confirmed(), *login)

    async def confirmed(self) -> Authority:
        """Authority with every write that was acknowledged before this call."""
        called_at = time.monotonic()
        async with (
            asyncio.timeout(CONFIRM_SECONDS + 0.5),
            self._asking,
        ):  # callers share a question that was asked after they came
            if self._answer[0] <= called_at:
                self._answer = (
                    time.monotonic(),
                    await self._bus.ask(ReadRevision(), CONFIRM_SECONDS),
                )
        revision = self._answer[1]
        if self._has(revision) and not self._behind.is_set():
            self._confirmed_at = time.monotonic()
        else:
            self._behind.set()
            await self._resync()
            if not self._has(revision):
                raise UnavailableError("authority is changing")
        return self.authority

    def _has(self, revision: Revision) -> bool:
        return revision.epoch == self.revision.epoch and revision.number <= self.revision.number

    async def _hear(self, news: AuthorityAnnounced) -> None:
        async with self._reading:
            following = Revision(self.revision.epoch, self.revision.number + 1)
            if news.revision == following and news.changes is not None:
                self.authority.apply(news.changes)
                self._adopt(news.revision, news.changes)
            elif news.revision == self.revision:
                self._confirmed_at = time.monotonic()
            elif not self._has(news.revision):
                self._behind.set()

    async def _catch_up(self) -> None:
        await self._behind.wait()
        await self._resync()

    async def _resync(self) -> None:
        async with self._reading:
            if self._behind.is_set():
                await self._read_all()

    async def _read_all(self) -> None:
        copy = await self._bus.ask(ReadAuthority())
        self.authority = Authority(copy.entries)
        self._behind.clear()
        self._adopt(copy.revision, None)

    def _adopt(self, revision: Revision, changes: list[Change] | None) -> None:
        self.revision, self._confirmed_at = revision, time.monotonic()
        for listener in self._listeners:
            listener(changes)
