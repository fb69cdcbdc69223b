"""Denying the jobs that wait on a topic that was disabled or removed, a slice at a time."""

import asyncio
from contextlib import suppress
from typing import Final

from capward.mesh.protocol.names import ALL_TENANTS
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward_dispatcher.engine import Engine
from capward_dispatcher.operations import DenyWaiting
from capward_dispatcher.queries import Queries

CHECK_SECONDS: Final = 0.5  # for jobs that reach such a topic's queue later, as retries do


class ClosedTopics:
    def __init__(self, registry: RegistryCopy, queries: Queries, engine: Engine) -> None:
        self._registry = registry
        self._queries = queries
        self._engine = engine
        self._changed = asyncio.Event()
        registry.on_change(lambda _: self._changed.set())

    async def step(self) -> None:
        """One slice of each such topic; or, if there is none, a pause."""
        self._changed.clear()
        denied, seq = 0, self._engine.seq
        for topic in filter(
            self._registry.authority.refusal_for, await self._queries.count_waiting(ALL_TENANTS)
        ):
            # It may have been registered just now, and then it stays so for the jobs up to `seq`.
            if refusal := (await self._registry.confirmed()).refusal_for(topic):
                denied += await self._engine.do(DenyWaiting(topic, refusal, seq)) or 0
        if not denied:
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._changed.wait()
