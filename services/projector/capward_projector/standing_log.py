"""Recording workers' changes of standing as evidence. Past an hourly limit they are counted."""

import secrets
import time
from collections import Counter
from typing import Final

from capward.errors import Code
from capward.mesh.base.backlog import Backlog
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.policy.authority import Authority
from capward.mesh.protocol.limits import NAME_CHARS
from capward.mesh.protocol.workers import WorkerSnapshot
from capward.mesh.runtime.service import Service
from capward.mesh.transport import evidence
from capward.mesh.transport.evidence import Kind, Record

WINDOW_SECONDS: Final = 3600
PER_WORKER: Final = 100  # records in a window, for one with a token or a credential of its own
FOR_ALL_OTHERS: Final = 1000  # for all the others together


class StandingLog:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._batches: Backlog[tuple[str, list[Record]]] = Backlog(1000)
        self._used: Counter[str] = Counter()
        self._opened_at = time.monotonic()
        service.stage(self._batches, self._append)

    def note(self, standing_changes: list[WorkerSnapshot], authority: Authority) -> None:
        if time.monotonic() - self._opened_at > WINDOW_SECONDS:
            self._opened_at, self._used = time.monotonic(), Counter()
        now = rfc3339(now_ms())
        records = [
            _record(worker, now) for worker in standing_changes if self._has_room(worker, authority)
        ]
        if records and not self._batches.put((secrets.token_hex(12), records)):
            records = []
        if len(records) < len(standing_changes):
            self._service.refuse(Code.STANDING_NOT_LOGGED, len(standing_changes) - len(records))

    def _has_room(self, worker: WorkerSnapshot, authority: Authority) -> bool:
        known = worker.credential or worker.worker_id in authority.credentials
        key, limit = (worker.worker_id, PER_WORKER) if known else ("", FOR_ALL_OTHERS)
        self._used[key] += 1
        return self._used[key] <= limit

    async def _append(self, batches: list[tuple[str, list[Record]]]) -> None:
        for batch_id, records in batches:
            await evidence.append(self._service.bus, records, batch_id)


def _record(worker: WorkerSnapshot, now: str) -> Record:
    detail = {
        "standing": worker.standing,
        "live": worker.liveness,
        "pool": worker.pool[:NAME_CHARS],
    }
    if worker.credential:
        detail["credential"] = worker.credential
    code = Code.DUPLICATE_WORKER if worker.duplicated else worker.reason
    return evidence.record(
        Kind.WORKER_STANDING, now, worker=worker.worker_id, code=code, detail=detail
    )
