"""Keeping the stream within its budget by archiving, and recovering after it lost records."""

import asyncio
import time
from collections import deque
from typing import Final

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.api.evidence import Archived, ArchiveLog, LogStatus, ReadLogStatus, RecoverLog
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.log.checkpoints import BrokenLogError
from capward.mesh.runtime.service import Service
from capward.mesh.transport import evidence, streams
from capward.mesh.transport.streams import EVIDENCE
from capward_evidence.collector import Collector, in_disk_thread
from capward_evidence.settings import Settings

ARCHIVE_SHARE: Final = 0.5  # of the budget, past which the stream is archived
SAMPLE_SECONDS: Final = 1.0
SAMPLES: Final = 600
RETRY_SECONDS: Final = 5.0


class Budget:
    def __init__(self, service: Service[Settings], collector: Collector) -> None:
        self._service = service
        self._bus = service.bus
        self._collector = collector
        self._samples: deque[tuple[float, int]] = deque(maxlen=SAMPLES)  # time, stream bytes
        self._archiving = asyncio.Lock()
        self._error: str | None = None

    async def _sample(self) -> int:
        used = (await streams.state_of(self._bus, EVIDENCE)).bytes
        if self._samples and used < self._samples[-1][1]:
            self._samples.clear()
        return used

    async def check_usage(self) -> None:
        settings, used = self._service.settings, await self._sample()
        self._samples.append((time.monotonic(), used))
        await self._collector.sign()
        if settings.auto_archive and used > ARCHIVE_SHARE * settings.evidence_bytes:
            try:
                await self.archive()
            except (UnavailableError, BrokenLogError) as error:
                self._error = str(error)
                self._service.log_outage(error)
                await asyncio.sleep(RETRY_SECONDS)

    async def status(self, _: ReadLogStatus) -> LogStatus:
        settings, used = self._service.settings, await self._sample()
        then, before = self._samples[0] if self._samples else (0.0, used)
        room = max(0, settings.evidence_bytes - used)
        left = int(room * (time.monotonic() - then) / (used - before)) if used > before else None
        position = self._collector.index.position
        return LogStatus(
            records=position.read.size,
            archived=position.archived.size,
            stream_bytes=used,
            budget_bytes=settings.evidence_bytes,
            seconds_left=left if room else 0,
            auto_archive=settings.auto_archive,
            archive_error=self._error,
            alert=self._collector.alert or None,
            refused=position.refused,
        )

    async def archive(self, asked: ArchiveLog | None = None) -> Archived:
        collector = self._collector
        async with self._archiving:
            if asked:  # on its own, the collector archives what it has, however far behind
                await collector.catch_up()
            collector.require_intact()
            done = await self._segment()
            # By sequence alone, a purge could empty a stream that has replaced the one archived.
            last = collector.index.position.archived.sequence
            if last and await collector.holds(last):
                await self._bus.jetstream(lambda js: js.purge_stream(EVIDENCE.name, last + 1))
            self._error = None
            return done

    async def _segment(self, resume: streams.StreamState | None = None) -> Archived:
        collector = self._collector
        archive, index = collector.archive, collector.index
        try:
            await collector.follow_archive()
            before = index.position
            if resume is not None or before.read.batches > before.archived.batches:
                await in_disk_thread(archive.write, index.path, before, resume)
                await collector.follow_archive()
        except BrokenLogError as error:
            raise BrokenLogError(f"nothing was archived: {error}") from None
        end = index.position.archived
        more = end.batches < before.read.batches
        return Archived(str(archive.path), end.size - before.archived.size, end.size, more)

    async def recover(self, command: RecoverLog) -> Archived:
        collector, bus = self._collector, self._bus
        async with self._archiving:
            if not (cause := collector.alert):
                raise RefusedError(Code.CONFLICT, "the evidence log is whole; nothing to recover")
            position, stream = collector.index.position, await streams.state_of(bus, EVIDENCE)
            if stream.first_seq > 1 and not position.read.size and not command.new_log:
                raise RefusedError(
                    Code.CONFLICT,
                    "the log's first records are in no index, archive or stream. Restore the "
                    "archive, or set a new CAPWARD_EVIDENCE_ORIGIN and pass --new-log.",
                )
            done = await self._segment(stream)
            if collector.index.position.segments == position.segments:
                raise RefusedError(
                    Code.CONFLICT,
                    f"records that were signed are not in {collector.index.path}. "
                    "Restore the index, the archive or the stream, or start a new log.",
                )
        detail = {"cause": cause, "kept": done.archived}
        kind, now = evidence.Kind.LOG_RECOVERED, rfc3339(now_ms())
        await evidence.append(bus, [evidence.record(kind, now, actor=command.actor, detail=detail)])
        return done
