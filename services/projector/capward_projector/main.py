"""The projector's wiring. Every replica keeps the whole table; the lease holder publishes it."""

import time
from itertools import chain
from typing import Final

from capward.mesh.api import projector as api
from capward.mesh.api.verifier import MarkerSent, WorkersSeen
from capward.mesh.base.times import now_ms
from capward.mesh.policy.authority import Change
from capward.mesh.protocol import packets, subjects
from capward.mesh.protocol.workers import WorkerSnapshot
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.mesh.runtime.verdicts import VerdictFollower
from capward_projector import counting
from capward_projector.intakes import WATCH_SECONDS, IntakeWatch
from capward_projector.publisher import Publisher
from capward_projector.settings import Settings
from capward_projector.storage import Storage
from capward_projector.worker_table import WorkerTable

MARKER_SECONDS: Final = 0.2
# A login that comes before the verifier is back gets no answer, and an SDK tries again after 4 s.
RELOGIN_SECONDS: Final = 5.0


class Projector:
    def __init__(
        self, service: Service[Settings], registry: RegistryCopy, storage: Storage
    ) -> None:
        self._bus = service.bus
        self._registry = registry
        self._storage = storage
        self.verdicts = VerdictFollower(service, registry)
        self.verdicts.on_change = self._on_verdicts
        self.table = WorkerTable(
            service.settings, registry.authority, service.refusals, self.verdicts.barring
        )
        self.publisher = Publisher(service, registry, self.table, storage)
        self._marked_at = time.monotonic()
        self._reconnects = 0
        self._excused_until = 0.0  # silence does not count while workers log in again
        registry.on_change(self._on_authority)

    def excuse_known_workers(self) -> None:
        """At a start, since NATS may have started again too. The first marker begins their time."""
        if self.table.entries:
            self._reconnects = -1

    def _on_authority(self, changes: list[Change] | None) -> None:
        self.table.on_authority(self._registry.authority, changes)
        self.publisher.wake_if_urgent()

    def _on_verdicts(self, nodes: set[str]) -> None:
        self.table.touch(self.verdicts.on_nodes(nodes, self.table.entries))
        self.publisher.wake_if_urgent()

    async def on_seen(self, seen: WorkersSeen) -> None:
        for heartbeat in seen.heartbeats:
            self.table.on_heartbeat(heartbeat)
        for worker_id, attested, count in seen.reports:
            self.table.note_reports(worker_id, count, attested=attested)
        if seen.marker:
            last, self._marked_at = self._marked_at, time.monotonic()
            if (reconnects := self._bus.nats.stats["reconnects"]) != self._reconnects:
                self._reconnects = reconnects
                self._excused_until = self._marked_at + RELOGIN_SECONDS
            self.table.advance(max(0.0, self._marked_at - max(last, self._excused_until)))
        self.publisher.wake_if_urgent()

    async def store_handshakes(self, command: api.StoreHandshakes) -> None:
        await self._registry.current()
        kept = [handshake for handshake in command.handshakes if self.table.on_handshake(handshake)]
        await self._storage.save_handshakes(kept)
        self.publisher.wake_if_urgent()
        for group in packets.split_as_json(kept):
            await self._bus.announce(api.HandshakesStored(group))

    async def on_handshakes(self, stored: api.HandshakesStored) -> None:
        for handshake in stored.handshakes:
            self.table.on_handshake(handshake)
        self.publisher.wake_if_urgent()

    async def list_workers(self, command: api.ListWorkers) -> list[WorkerSnapshot]:
        self.table.refresh(now_ms())
        found = self.table.refused() if command.refused else self.table.members()
        wanted = (worker for worker in found if command.worker_id in ("", worker.worker_id))
        return sorted(wanted, key=lambda worker: worker.worker_id)

    async def count_workers(self, _: api.CountWorkers) -> api.WorkerCounts:
        self.table.refresh(now_ms())
        return counting.count_workers(chain(self.table.members(), self.table.refused()))

    async def preview(self, command: api.PreviewWorkers) -> list[api.WorkerPreview]:
        await self._registry.confirmed()
        self.table.refresh(now_ms())
        return list(self.table.preview(command.flags, now_ms()))

    async def send_marker(self) -> None:
        if self.publisher.leading and self._bus.nats.is_connected:
            await self._bus.announce(MarkerSent())


async def wire(service: Service[Settings]) -> None:
    storage = Storage(service.redis(), service.id)
    registry = await RegistryCopy.start(service)
    projector = Projector(service, registry, storage)
    await service.bus.listen(api.HandshakesStored, projector.on_handshakes)
    await service.retry_outages(lambda: storage.load_into(projector.table))
    projector.table.refresh(now_ms())
    projector.table.take_changes()  # they were recorded when they happened
    projector.excuse_known_workers()
    await projector.verdicts.open()
    await service.bus.listen(WorkersSeen, projector.on_seen)
    await service.answer(api.StoreHandshakes, projector.store_handshakes)
    await service.answer(api.PreviewWorkers, projector.preview)
    await service.answer(api.ListWorkers, projector.list_workers)
    await service.answer(api.CountWorkers, projector.count_workers)
    watch = IntakeWatch(service, registry, lambda: projector.publisher.leading)
    await service.answer(api.ReadIntakes, watch.read)
    service.repeat(watch.check, WATCH_SECONDS)
    await service.subscribe(subjects.SNAPSHOT_REQUEST, projector.publisher.on_request, shared=False)
    service.repeat(projector.publisher.step, 0)
    service.repeat(projector.send_marker, MARKER_SECONDS)
    service.cleanup.push_async_callback(projector.publisher.release_lease)
