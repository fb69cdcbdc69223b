"""What a check found. An attempt is open, was stopped, or could not be made."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Final, TypeVar

import msgspec

from capward.errors import CapwardError

ANSWER_SECONDS: Final = 8  # longer than a server waits for an auth callout
POLL_SECONDS: Final = 0.03

T = TypeVar("T")


class UncheckedError(CapwardError):
    """The attempt could not be made, or says nothing either way."""


class Status(StrEnum):
    OPEN = "open"
    UNCHECKED = "unchecked"
    CLOSED = "closed"


class Check(msgspec.Struct):
    name: str
    rule: str
    status: Status = Status.UNCHECKED
    open: list[str] = []  # the attempts that worked
    stopped: list[str] = []  # those that did not
    unchecked: list[str] = []  # why some could not be made
    fix: str = ""

    @contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
        except UncheckedError as error:
            if str(error) not in self.unchecked:
                self.unchecked.append(str(error))

    def record(self, what: str, *, worked: bool) -> None:
        (self.open if worked else self.stopped).append(what)

    async def compare(
        self, what: str, attempt: Callable[[T], Awaitable[bool]], outsider: T, owner: T
    ) -> None:
        """The outsider counts as stopped only if the same attempt then works for the owner."""
        worked = await attempt(outsider)
        if worked or await attempt(owner):
            self.record(what, worked=worked)
        else:
            self.unchecked.append(f'"{what}" fails even for a party that is allowed to')

    def conclude(self, fix: str) -> None:
        if self.open:
            self.status, self.fix = Status.OPEN, fix
        elif self.stopped and not self.unchecked:
            self.status = Status.CLOSED


class Report(msgspec.Struct, frozen=True):
    checks: list[Check]
    notes: list[str]


async def poll(look: Callable[[], Awaitable[T]], seconds: float) -> T:
    """The first true value, or the last one when the time is up."""
    deadline = time.monotonic() + seconds
    while not (found := await look()) and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)
    return found


async def until(what: str, look: Callable[[], Awaitable[T | None]]) -> T:
    if found := await poll(look, ANSWER_SECONDS):
        return found
    raise UncheckedError(
        f"after {ANSWER_SECONDS} s, still waiting until {what}. See `capward status`."
    )
