"""What the lease holder does: number the changes, announce them, and write the read model.

A worker is stored before it is announced. Whoever takes over therefore knows every worker
that subscribers do, and a restart never makes live workers look offline.
"""

import asyncio
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Final

from nats.aio.msg import Msg

from capward.mesh.base.times import now_ms
from capward.mesh.policy import advice
from capward.mesh.protocol import packets, subjects, workers
from capward.mesh.protocol.workers import INSTANCE_LABEL, WorkerSnapshot
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.wire import mesh_pb2
from capward.wire.mesh_pb2 import FleetUpdate, Mesh
from capward_projector import document
from capward_projector.settings import Settings
from capward_projector.standing_log import StandingLog
from capward_projector.storage import LEASE_SECONDS, Storage
from capward_projector.worker_table import WorkerTable

GATHER_SECONDS: Final = 0.2  # telemetry waits this long, so that heartbeats share a packet
TELEMETRY_RATE: Final = 1000  # the most workers a second whose telemetry alone is announced
URGENT_PAUSE_SECONDS: Final = 0.01
QUIET_SECONDS: Final = 1.0  # an empty change after this tells subscribers that they are current
DOCUMENT_SECONDS: Final = 0.5  # the least between two writes of the read model
DOCUMENT_SECONDS_PER_WORKER: Final = 0.001
NOTICE_PROBLEMS: Final = 50
RENEW_SECONDS: Final = LEASE_SECONDS / 4


def _paged(members: Iterable[WorkerSnapshot]) -> list[list[mesh_pb2.WorkerSnapshot]]:
    messages = map(workers.to_wire, members)
    return list(packets.split_by_bytes(messages, mesh_pb2.WorkerSnapshot.ByteSize))


class Publisher:
    def __init__(
        self,
        service: Service[Settings],
        registry: RegistryCopy,
        table: WorkerTable,
        storage: Storage,
    ) -> None:
        self._service = service
        self._registry = registry
        self._table = table
        self._storage = storage
        self._standing_log = StandingLog(service)
        self._wake = asyncio.Event()
        self._epoch = ""  # empty while another replica leads
        self._sequence = 0
        self._announced: dict[str, WorkerSnapshot] = {}
        self._unsaved: set[str] = set()
        self._pages: list[bytes] = []  # of the full snapshot, until the next change
        self._renewed_at = self._changed_at = self._full_at = self._written_at = float("-inf")
        self._refreshed_at = float("-inf")
        self._outdated = False  # the read model lacks something urgent

    def wake_if_urgent(self) -> None:
        if self._table.urgent:
            self._wake.set()

    @property
    def leading(self) -> bool:
        return bool(self._epoch) and time.monotonic() - self._renewed_at < LEASE_SECONDS

    async def step(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GATHER_SECONDS):
                await self._wake.wait()
        self._wake.clear()
        await self._registry.current()
        await self._renew_lease()
        last, self._refreshed_at = self._refreshed_at, time.monotonic()
        share = int(TELEMETRY_RATE * min(1, self._refreshed_at - last))
        self._table.refresh(now_ms(), share)
        urgent = self._table.urgent
        changed, standing_changes = self._table.take_changes()
        notable, self._table.notable = self._table.notable, set()
        if self.leading:
            self._standing_log.note(standing_changes, self._registry.authority)
            self._unsaved |= changed
            self._outdated |= urgent
            await self._lead(changed, urgent=urgent)
            await self._notify(notable)
        else:
            self._epoch = ""
            self._unsaved.clear()
        await asyncio.sleep(URGENT_PAUSE_SECONDS)

    async def _lead(self, changed: set[str], *, urgent: bool) -> None:
        try:
            if urgent:
                await self._storage.save_heartbeats(self._table, changed)
            await self._announce(changed)
        except Exception:
            self._epoch = (
                ""  # these changes were not announced, so start again from a full snapshot
            )
            raise
        await self._write()

    async def _notify(self, ids: set[str]) -> None:
        bus, authority, now = self._service.bus, self._registry.authority, now_ms()
        for worker in [worker for name in ids for worker in self._table.claimants(name)]:
            if instance := worker.labels.get(INSTANCE_LABEL):
                problems = islice(advice.problems(authority, worker, now), NOTICE_PROBLEMS)
                notice = mesh_pb2.Notice(
                    instance=instance,
                    standing=worker.standing,
                    problems=map(packets.refusal_to_wire, problems),
                )
                data = packets.wrap(bus.sender, Mesh(notice=notice))
                await bus.nats.publish(subjects.worker_control(worker.worker_id), data)

    async def _renew_lease(self) -> None:
        asked_at = time.monotonic()
        if self.leading and asked_at - self._renewed_at < RENEW_SECONDS:
            return
        was_leading = self.leading
        if not await self._storage.hold_lease():
            self._epoch = ""
            return
        if not was_leading:
            await self._storage.load_into(self._table)
            self._table.refresh(now_ms())
            self._epoch, self._sequence, self._pages = secrets.token_hex(8), 0, []
            self._announced = {worker.worker_id: worker for worker in self._table.members()}
            self._unsaved.update(self._table.entries)
            self._full_at = float("-inf")
        self._renewed_at = asked_at

    def _packet(self, update: FleetUpdate) -> bytes:
        update.epoch, update.sequence, update.captured_at_ms = self._epoch, self._sequence, now_ms()
        return packets.wrap(self._service.bus.sender, Mesh(fleet=update))

    async def _announce(self, changed: set[str]) -> None:
        members = {name: worker for name in changed if (worker := self._table.member(name))}
        removed = [name for name in changed - members.keys() if self._announced.pop(name, None)]
        self._announced |= members
        if not members and not removed and time.monotonic() - self._changed_at < QUIET_SECONDS:
            return
        self._changed_at, self._pages = time.monotonic(), []
        updates = [FleetUpdate(workers=page) for page in _paged(members.values())]
        updates += [
            FleetUpdate(removed=page) for page in packets.split_by_bytes(removed, _encoded_size)
        ]
        ready = []  # all are numbered first, since a snapshot may be sent between two of them
        for update in updates or [FleetUpdate()]:
            self._sequence += 1
            update.pages = 1
            ready.append(self._packet(update))
        for data in ready:
            await self._service.bus.nats.publish(subjects.CHANGED, data)

    async def _write(self) -> None:
        now = time.monotonic()
        due = now - self._full_at >= self._service.settings.snapshot_seconds
        pause = max(DOCUMENT_SECONDS, DOCUMENT_SECONDS_PER_WORKER * len(self._announced))
        if due or (self._outdated and now - self._written_at >= pause):
            members = sorted(self._announced.values(), key=lambda worker: worker.worker_id)
            text = document.render(members, self._registry.authority, self._service.id, now_ms())
            await self._storage.save_document(text)
            self._written_at, self._outdated = now, False
        if due:
            saving = set(self._unsaved)
            await self._storage.save_heartbeats(self._table, saving)
            self._unsaved -= saving
            await self._send_snapshot(subjects.SNAPSHOT)
            self._full_at = now

    async def _send_snapshot(self, subject: str) -> None:
        if not self._pages:
            pages = _paged(self._announced.values()) or [[]]
            self._pages = [
                self._packet(FleetUpdate(full=True, page=number, pages=len(pages), workers=page))
                for number, page in enumerate(pages)
            ]
        for data in self._pages:
            await self._service.bus.nats.publish(subject, data)

    async def on_request(self, message: Msg) -> None:
        if self.leading and subjects.is_inbox(message.reply):
            await self._send_snapshot(message.reply)

    async def release_lease(self) -> None:
        if self.leading:
            with suppress(Exception):  # the lease then runs out by itself
                await asyncio.wait_for(self._storage.release_lease(), 0.5)


def _encoded_size(worker_id: str) -> int:
    return len(worker_id.encode()) + 3
