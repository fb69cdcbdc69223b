"""The collector: folds the evidence stream into its index, and answers searches."""

import asyncio
import base64
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

import msgspec

from capward.errors import RefusedError, UnavailableError
from capward.mesh import packets, streams
from capward.mesh.changes import Tally, TallyFaults
from capward.mesh.commands import Listing, SearchEvidence
from capward.mesh.service import Service
from capward.mesh.streams import EVIDENCE
from capward_evidence.index import Batch, Index
from capward_evidence.reader import Reader

CATCH_UP_SECONDS: Final = 7.0
# A commit rewrites pages all over the index, so records share one unless somebody is waiting.
STORE_SECONDS: Final = 1.0
STORE_RECORDS: Final = 30_000


class Collector:
    def __init__(self, service: Service, index: Index) -> None:
        self._service = service
        self._index = index
        self._reader = Reader(service.bus)
        self._reading = False
        self._read = 0  # the last stream sequence that is in the index
        self._writing = asyncio.Lock()
        self._searches = 0  # that wait for the index to catch up

    async def _open(self) -> None:
        bus, index = self._service.bus, self._index
        await streams.ensure(bus, EVIDENCE)
        self._read = index.sequence
        if index.sequence and await self._batch_at(index.sequence) != index.batch:
            self._service.log.error(
                "the evidence stream has lost records that the index holds. "
                "The index keeps them, and the stream is read again from its start."
            )
            self._read = 0
        await self._reader.open(self._read + 1)

    async def _batch_at(self, sequence: int) -> str | None:
        request = msgspec.json.encode({"seq": sequence})
        answer = await self._service.bus.jetstream(
            f"$JS.API.STREAM.MSG.GET.{EVIDENCE.name}", request
        )
        if answer.get("error", {}).get("code") == 404:
            return None
        data = base64.b64decode(streams.checked(answer)["message"].get("data", ""))
        with suppress(RefusedError):
            return packets.parse(data).mesh.evidence.id
        return ""

    async def fold(self) -> None:
        if not self._reading:
            await self._open()
        self._reading = False  # until this pull is stored
        batches, store_at = await self._reader.next(), time.monotonic() + STORE_SECONDS
        while batches and not self._searches and time.monotonic() < store_at:
            if sum(len(batch.leaves) for batch in batches) >= STORE_RECORDS:
                break
            batches += await self._reader.next()
        if batches:
            await asyncio.shield(self._store(batches))
            self._read = batches[-1].sequence
        self._service.counts["records"] = self._index.size
        self._reading = True

    async def _store(self, batches: list[Batch]) -> None:
        async with self._writing:
            try:
                await asyncio.to_thread(self._index.add, batches)
            except sqlite3.OperationalError as error:  # such as a full disk
                raise UnavailableError(f"the evidence index cannot be written: {error}") from None

    async def close(self) -> None:
        async with self._writing:
            self._index.close()

    async def search(self, query: SearchEvidence) -> Listing[dict[str, Any]]:
        await self._catch_up()
        return await asyncio.to_thread(self._index.search, query)

    async def tally(self, command: TallyFaults) -> list[Tally]:
        await self._catch_up()
        return await asyncio.to_thread(self._index.tally, command.since)

    async def _catch_up(self) -> None:
        state = await streams.state_of(self._service.bus, EVIDENCE)
        self._searches += 1
        try:
            async with asyncio.timeout(CATCH_UP_SECONDS):
                while self._read < state.last_seq:
                    await asyncio.sleep(0.01)
        except TimeoutError:
            raise UnavailableError("the evidence collector is catching up with the log") from None
        finally:
            self._searches -= 1


async def wire(service: Service) -> None:
    collector = Collector(service, Index(Path(service.settings.data_dir)))
    service.cleanup.push_async_callback(collector.close)
    await service.persist(collector.fold)
    service.repeat(collector.fold, 0)
    await service.answer(SearchEvidence, collector.search)
    await service.answer(TallyFaults, collector.tally)
