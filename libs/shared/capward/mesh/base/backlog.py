"""Batching without a timer: a stage takes whatever arrived while it was busy."""

import asyncio
from collections import deque
from typing import Final, Generic, TypeVar

BATCH_ITEMS: Final = 512  # the most that a stage takes at once, to bound one Redis call


T = TypeVar("T")


class Backlog(Generic[T]):
    """A bounded queue with one reader."""

    def __init__(self, capacity: int = 100 * BATCH_ITEMS) -> None:
        self._items: deque[T] = deque()
        self._capacity = capacity
        self._wake = asyncio.Event()
        self._closed = False

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> bool:
        """False if there is no room."""
        if len(self._items) >= self._capacity or self._closed:
            return False
        self._items.append(item)
        self._wake.set()
        return True

    async def take(self, limit: int = BATCH_ITEMS) -> list[T]:
        """Wait for at least one item. Empty only once closed and drained."""
        while not self._items and not self._closed:
            self._wake.clear()
            await self._wake.wait()
        return [self._items.popleft() for _ in range(min(limit, len(self._items)))]

    def drain(self) -> list[T]:
        """Everything, without waiting."""
        items = list(self._items)
        self._items.clear()
        return items

    def close(self) -> None:
        self._closed = True
        self._wake.set()
