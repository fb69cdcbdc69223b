"""The jobs that wait in a validator. Tenants take turns, and each one's jobs stay in order."""

import asyncio
from collections import deque
from typing import Final

import msgspec

from capward.mesh.api.validator import Receipt
from capward.mesh.base.backlog import BATCH_ITEMS, Backlog
from capward.mesh.base.units import MIB
from capward.mesh.transport.intake import Arrival, Intake
from capward_validator.requests import Candidate

TURN_BYTES: Final = 2 * MIB  # of one tenant's jobs, after which a batch takes no more of them


class Request(msgspec.Struct):
    """Jobs that are answered together."""

    left: int
    done: "asyncio.Future[None]"  # cancelled if the submitter was told to try again


class Waiting(msgspec.Struct):
    """A job, with either the request or the stream's packet that it came in."""

    candidate: Candidate
    request: Request | None = None
    packet: tuple[Intake, Arrival] | None = None
    rereads: int = 0  # how often its payload was gone when the dispatcher came to claim it
    is_settled: bool = False  # the dispatcher has it, or its refusal
    receipt: Receipt | None = None


class Turns(Backlog[Waiting]):
    """Unbounded: the intakes and `Room` limit what is put here."""

    def __init__(self) -> None:
        super().__init__()
        self._lanes: dict[str, deque[Waiting]] = {}  # the tenant whose turn is next comes first

    def __len__(self) -> int:
        return sum(map(len, self._lanes.values()))

    def put(self, item: Waiting) -> bool:
        self._lane(item).append(item)
        return True

    def put_back(self, items: list[Waiting]) -> None:
        for item in reversed(items):
            self._lane(item).appendleft(item)

    def _lane(self, item: Waiting) -> deque[Waiting]:
        if (lane := self._lanes.get(item.candidate.tenant)) is None:
            lane = self._lanes[item.candidate.tenant] = deque()
            self._wake.set()
        return lane

    async def take(self, limit: int = BATCH_ITEMS) -> list[Waiting]:
        while not self._lanes and not self._closed:
            self._wake.clear()
            await self._wake.wait()
        batch: list[Waiting] = []
        tenants = sorted(list(self._lanes)[:limit], key=lambda name: len(self._lanes[name]))
        for position, tenant in enumerate(tenants):  # what a short lane leaves goes to the longer
            lane, room = self._lanes.pop(tenant), TURN_BYTES
            for _ in range(min(len(lane), (limit - len(batch)) // (len(tenants) - position))):
                batch.append(item := lane.popleft())
                if (room := room - item.candidate.size) <= 0:
                    break
            if lane:
                self._lanes[tenant] = lane
        return batch
