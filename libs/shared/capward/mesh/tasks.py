"""Ending tasks for certain."""

import asyncio
from collections.abc import Iterable
from typing import Any


async def end(tasks: Iterable["asyncio.Task[Any]"], patience: float = 0.1) -> None:
    """Cancel them until they have ended, and drop what they raised.

    Once is not enough: nats-py swallows a cancellation that arrives while it flushes, and so
    can `wait_for` on Python 3.11. `patience` is how long a task gets for cleaning up.
    """
    every = set(tasks)
    while running := [task for task in every if task.cancel()]:
        await asyncio.wait(running, timeout=patience)
    await asyncio.gather(*every, return_exceptions=True)
