"""The event stream's source: one subscription to the bus, shared by every viewer.

Each event is encoded once. A subject is followed only while somebody wants what it carries, so a
gateway without viewers does no more than survey the services now and then, for the charts.
"""

import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Final

import msgspec
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.api.projector import ListWorkers
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.connect.fleet import FleetFollower
from capward.mesh.policy.authority import WORKERS, Change
from capward.mesh.protocol import packets, subjects
from capward.mesh.protocol.workers import WorkerSnapshot
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.wire.cap_pb2 import ALERT_SEVERITY_CRITICAL
from capward_gateway.fleet import News, view_of
from capward_gateway.history import History
from capward_gateway.viewers import Viewer, frame

Receive = Callable[[Msg], Awaitable[None]]

KINDS: Final = ("status", "points", "workers", "refused", "outcomes", "registry", "alert")

MAX_VIEWERS: Final = 100
TURN_SECONDS: Final = 0.5
SURVEY_SECONDS: Final = 2.0
UNWATCHED_SECONDS: Final = 5.0  # between surveys without a viewer
STALE_SECONDS: Final = 5.0  # the projector says something every second
OUTCOMES_PER_TURN: Final = 100


class _Follower(FleetFollower):
    """One whose subscriptions the feed makes and ends."""

    def routes(self) -> dict[str, Receive]:
        return dict.fromkeys((subjects.SNAPSHOT, subjects.CHANGED, self._inbox), self._receive)


class Feed:
    _whole_fleet: bytes | None  # until the fleet changes
    _stale: bool  # as viewers were last told

    def __init__(self, service: Service, registry: RegistryCopy) -> None:
        self._service = service
        self._registry = registry
        self._viewers: set[Viewer] = set()
        self._subscriptions: dict[str, list[Subscription]] = {}  # by kind
        self._latest: dict[str, bytes] = {}  # of the kinds whose every event is the whole state
        self._history = History()
        self._surveyed_at = float("-inf")
        self._outcomes: deque[bytes] = deque(maxlen=OUTCOMES_PER_TURN)
        self._outcomes_heard = 0
        self._drained: set[str] = set()
        self._forget_fleet()
        self._on_authority(None)
        registry.on_change(self._on_authority)

    def start(self, read_status: Callable[[], Awaitable[Any]]) -> None:
        """`read_status` gives what `GET /status` answers."""
        self._read_status = read_status
        self._service.repeat(self._turn, TURN_SECONDS)
        self._service.repeat(self._survey, TURN_SECONDS / 2)
        self._service.repeat(self._list_refused, 3 * TURN_SECONDS)

    def close(self) -> None:
        for viewer in self._viewers:
            viewer.close()

    def watch(self, kinds: frozenset[str], allowed: Callable[[], bool]) -> AsyncIterator[bytes]:
        """The frames for one viewer. They end once `allowed` says no."""
        if len(self._viewers) >= MAX_VIEWERS:
            message = f"this gateway has {MAX_VIEWERS} event streams open. Close some, or wait."
            raise RefusedError(Code.OVERLOADED, message)

        async def frames() -> AsyncIterator[bytes]:
            if len(self._viewers) >= MAX_VIEWERS:  # others were let in at the same moment
                return
            self._viewers.add(viewer := Viewer(kinds))
            try:
                await self._follow()  # so that nothing after the first frame is missed
                async for data in viewer.frames(self._whole, allowed):
                    yield data
            finally:
                self._viewers.discard(viewer)

        return frames()

    def _wanted(self, kind: str) -> bool:
        return any(kind in viewer.kinds for viewer in self._viewers)

    def _tell(self, kind: str, data: bytes) -> None:
        for viewer in self._viewers:
            viewer.offer(kind, data)

    def _replace(self, kind: str, value: Any) -> None:
        self._latest[kind] = frame(kind, value)
        self._tell(kind, self._latest[kind])

    def _whole(self, kind: str) -> list[bytes] | None:
        if kind == "points":
            return [frame(kind, {"full": True, "items": list(self._history.points)})]
        if kind == "workers":
            if not self._follower.view.epoch:
                return None
            if self._whole_fleet is None:
                self._whole_fleet = self._workers(list(self._follower.view.workers.values()))
            return [self._whole_fleet]
        if kind in ("outcomes", "alert"):
            return []
        return [self._latest[kind]] if kind in self._latest else None

    async def _follow(self) -> None:
        sources: dict[str, dict[str, Receive]] = {
            "workers": self._follower.routes(),
            "outcomes": {subjects.OUTCOME: self._on_outcome},
            "alert": {subjects.ALERT: self._on_alert},
        }
        nats = self._service.bus.nats
        for kind, routes in sources.items():
            if self._wanted(kind) and kind not in self._subscriptions:
                made = self._subscriptions[kind] = []
                for subject, receive in routes.items():
                    made.append(await nats.subscribe(subject, cb=receive))
        if "workers" in self._subscriptions:
            await self._follower.catch_up()

    async def _turn(self) -> None:
        for kind in [kind for kind in self._subscriptions if not self._wanted(kind)]:
            if kind == "workers":
                self._forget_fleet()
            for subscription in self._subscriptions.pop(kind):
                await subscription.unsubscribe()
        await self._follow()
        changed, removed = self._news.take(self._follower.view.workers)
        was_stale, self._stale = self._stale, self._follower.age > STALE_SECONDS
        if changed or removed or self._stale != was_stale:
            self._whole_fleet = None
            self._tell("workers", self._workers(changed, removed))
        if self._outcomes:
            items = [item for data in self._outcomes if (item := _outcome(data))]
            skipped = self._outcomes_heard - len(self._outcomes)
            self._outcomes.clear()
            self._outcomes_heard = 0
            self._tell("outcomes", frame("outcomes", {"items": items, "skipped": skipped}))

    def _forget_fleet(self) -> None:
        self._news = News()
        self._follower = _Follower(self._service.bus.nats, self._news.hear)
        self._whole_fleet, self._stale = None, True

    def _workers(self, workers: list[WorkerSnapshot], removed: list[str] | None = None) -> bytes:
        """Without `removed`, the whole fleet."""
        authority, now = self._registry.authority, now_ms()
        items = [view_of(authority, worker, now) for worker in workers]
        stale = self._follower.age > STALE_SECONDS
        said = {"full": removed is None, "stale": stale, "items": items, "removed": removed or []}
        return frame("workers", said)

    def _on_authority(self, changes: list[Change] | None) -> None:
        revision = self._registry.revision
        self._replace("registry", {"revision": f"{revision.epoch}.{revision.number}"})
        # Allow-lists and drains are shown with a worker, but are no part of its snapshot.
        drained = {*self._registry.authority.drained}
        toggled, self._drained = drained ^ self._drained, drained
        granted = [each.name.removesuffix("*") for each in changes or () if each.section == WORKERS]
        starts = ("",) if changes is None else (*granted, *toggled)
        if starts:
            self._news.retell(
                name for name in self._follower.view.workers if name.startswith(starts)
            )

    async def _on_outcome(self, message: Msg) -> None:
        self._outcomes.append(message.data)
        self._outcomes_heard += 1

    async def _on_alert(self, message: Msg) -> None:
        with suppress(RefusedError):
            alert = packets.parse(message.data).alert
            critical = alert.severity == ALERT_SEVERITY_CRITICAL
            said = {"code": alert.code, "message": alert.message, "critical": critical}
            self._tell("alert", frame("alert", said))

    async def _survey(self) -> None:
        watched = self._wanted("status") or self._wanted("points")
        age = time.monotonic() - self._surveyed_at
        if age > SURVEY_SECONDS and not watched:
            self._latest.pop("status", None)
        if age < (SURVEY_SECONDS if watched else UNWATCHED_SECONDS):
            return
        self._surveyed_at = time.monotonic()
        status = await self._read_status()
        self._replace("status", status)
        replicas = [each for service in status.services.values() for each in service]
        if points := self._history.add(replicas, sum(status.waiting.values()), now_ms()):
            self._tell("points", frame("points", {"full": False, "items": points}))

    async def _list_refused(self) -> None:
        """They are no part of the fleet, so the bus does not carry them."""
        if not self._wanted("refused"):
            self._latest.pop("refused", None)
            return
        with suppress(UnavailableError):
            found = await self._service.bus.ask(ListWorkers(refused=True), SURVEY_SECONDS)
            items = [view_of(self._registry.authority, worker, now_ms()) for worker in found]
            if frame("refused", {"items": items}) != self._latest.get("refused"):
                self._replace("refused", {"items": items})


class _Outcome(msgspec.Struct, frozen=True):
    job_id: str
    topic: str
    state: str
    error_code: str
    worker_id: str
    attempts: int
    time: str


def _outcome(data: bytes) -> _Outcome | None:
    try:
        packet = packets.parse(data)
    except RefusedError:
        return None
    result, outcome = packet.job_result, packet.mesh.outcome
    state, at = packets.STATE_OF.get(result.status, ""), packet.created_at.ToMilliseconds()
    ran = (outcome.worker_id, outcome.attempts, rfc3339(at))
    return _Outcome(result.job_id, outcome.topic, state, result.error_code, *ran)
