"""The one loop that changes job state: script, evidence, packets, and only then the replies.

Each run leaves an outbox entry. It is cleared once the server is known to have its packets;
until then any replica may finish it after its lease. A job is sent only by the run that
chose its worker, within the lease and after a last look at authority. Whoever finishes an
entry for another cannot know what was sent, and so marks those workers as in doubt.
"""

import asyncio
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, starmap
from typing import Any, Final

import msgspec

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.base.backlog import BATCH_ITEMS, Backlog
from capward.mesh.connect.fleet import FleetFollower
from capward.mesh.protocol import packets
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.mesh.runtime.verdicts import VerdictFollower
from capward.mesh.transport import evidence
from capward.mesh.transport.bus import REQUEST_SECONDS
from capward_dispatcher import effects
from capward_dispatcher.courier import Courier
from capward_dispatcher.jobs import Job
from capward_dispatcher.ledger import LEASE_SECONDS, Answer, Entry, Ledger, Op, Plan
from capward_dispatcher.roster import Roster
from capward_dispatcher.settings import Settings

RUN_OPS: Final = 2 * BATCH_ITEMS
OPEN_RUNS: Final = 2  # Redis works on one while we send for the one before
ANSWER_SECONDS: Final = REQUEST_SECONDS - 2
SEND_SECONDS: Final = LEASE_SECONDS - 0.5


class Work(msgspec.Struct):
    ops: list[Op] = []
    lanes: Iterable[str] = ()  # those that the operations may put jobs in
    reply: "asyncio.Future[list[Any]] | None" = None


class Run(msgspec.Struct):
    """One that Redis has made, and that is not yet recorded and announced."""

    entry: Entry | None
    placed: Entry | None
    send_by: float  # monotonic
    works: list[Work]
    replies: list[Any]


class Engine:
    def __init__(
        self,
        service: Service[Settings],
        registry: RegistryCopy,
        ledger: Ledger,
        fleet: FleetFollower,
        roster: Roster,
        verdicts: VerdictFollower,
    ) -> None:
        self._courier = Courier(service, registry, roster, verdicts, self.later)
        self._service = service
        self._registry = registry
        self._ledger = ledger
        self._fleet = fleet
        self._roster = roster
        self._work: Backlog[Work] = Backlog()
        self._runs: Backlog[Run] = Backlog()
        self._placed: Backlog[tuple[Entry, float]] = Backlog()  # if it is full, leases run out
        self._overtaken: dict[str, bool] = {}  # their attempts, by nonce: whether closed since
        self._room = asyncio.Semaphore(OPEN_RUNS)
        self._own: list[Op] = []  # for the next run
        self._lanes: set[str] = set()
        self._published: list[str] = []  # entries whose packets the server may not have yet
        self._servers = ""

    async def open(self) -> None:
        await self._courier.open()
        self._service.stage(self._work, self._handle, self._fail)
        self._service.stage(self._runs, self._conclude_runs)
        self._service.stage(self._placed, self._send_placed)
        self._service.on_reconnect.append(self._on_reconnect)
        self._note_broker(reconnected=False)

    def _note_broker(self, reconnected: bool) -> None:
        server_id = self._service.bus.nats._server_info["server_id"]  # it has no accessor
        self.later(("broker", {"id": server_id, "reconnected": reconnected}))

    def note_servers(self, nodes: str) -> None:
        """Jobs and results can go with a node or a primary while we stay connected."""
        servers, before = f"{nodes} {self._ledger.primary}".strip(), self._servers
        if servers != before:
            self._servers = servers
            self.later(("broker", {"id": servers, "reconnected": bool(before)}))

    def _on_reconnect(self) -> None:
        self._published = []  # their leases run out, and they are told again
        self._note_broker(reconnected=True)

    def later(self, *ops: Op) -> None:
        """Have another run made soon, with these operations in it."""
        self._own += ops
        if not len(self._work):
            self._work.put(Work())

    async def do(self, ops: list[Op], lanes: Iterable[str] = ()) -> list[Any]:
        """The replies, once the effects are stored and in the evidence."""
        reply = asyncio.get_running_loop().create_future()
        if not self._work.put(Work(ops, lanes, reply)):
            raise UnavailableError("the dispatcher is busy")
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return list(await reply)
        except TimeoutError:
            raise UnavailableError("the dispatcher cannot store changes now") from None

    def unconfirmed(self) -> tuple[list[str], int]:
        """Take this before a round trip to the server, and pass it to `confirm` after it."""
        return self._published, len(self._published)

    def confirm(self, mark: tuple[list[str], int]) -> None:
        published, count = mark
        if published is self._published and count:
            self._own.append(("clear", published[:count]))
            del published[:count]

    async def adopt(self, entry_id: str) -> None:
        """Finish an entry that its owner has left."""
        if entry := await self._ledger.entry(entry_id):
            await evidence.append(self._service.bus, list(effects.records(entry)), entry_id)
            await self._announce(entry)
            workers = {job.worker for job in entry.jobs("send")}
            self.later(*(("doubt", {"id": worker}) for worker in workers))
        self._published.append(entry_id)

    async def close(self) -> None:
        """Leave no entry behind that another replica would have to announce again."""
        if self._own:
            for run in await self._run([], sending=False):
                await self._conclude(run)

    async def _handle(self, batch: list[Work]) -> None:
        for group in packets.split_by_bytes(batch, lambda work: len(work.ops), RUN_OPS):
            async with self._room:
                await self._service.retry_outages(self._registry.current)
                runs = await self._run([w for w in group if not (w.reply and w.reply.done())])
            for run in runs:
                await self._room.acquire()
                self._runs.put(run)

    async def _conclude_runs(self, runs: list[Run]) -> None:
        for run in runs:
            with self._only_once(run.entry):
                await self._conclude(run)
            self._room.release()

    async def _send_placed(self, batch: list[tuple[Entry, float]]) -> None:
        async def send(entry: Entry, send_by: float) -> None:
            with self._only_once(entry):
                await self._finish(entry, send_by)
            for job in entry.jobs("send"):
                del self._overtaken[job.nonce]

        await asyncio.gather(*starmap(send, batch))

    @contextmanager
    def _only_once(self, entry: Entry | None) -> Iterator[None]:
        """A bug is not left to the stage, which would send the jobs again."""
        try:
            yield
        except Exception:
            self._service.report_bug(*(event.job.trace for event in entry.events) if entry else ())

    async def _conclude(self, run: Run) -> None:
        if run.entry:
            if self._overtaken:
                closed = {job.nonce for job in run.entry.jobs("stop")} & self._overtaken.keys()
                self._overtaken |= dict.fromkeys(closed, True)
            await self._finish(run.entry, run.send_by)
        if run.placed and self._placed.put((run.placed, run.send_by)):
            self._overtaken |= {job.nonce: False for job in run.placed.jobs("send")}
        replies = iter(run.replies)
        for work in run.works:
            own = list(islice(replies, len(work.ops)))
            if work.reply and not work.reply.done():
                work.reply.set_result(own)

    async def _fail(self, batch: list[Work]) -> None:
        for work in batch:
            if work.reply and not work.reply.done():
                failure = "the dispatcher failed; its log says why"
                work.reply.set_exception(RefusedError(Code.INTERNAL_ERROR, failure))

    async def _plans(self) -> dict[str, Plan]:
        if any(self._roster.plan(lane).refusal for lane in self._lanes):
            await self._registry.confirmed()  # the topic may have been registered just now
        plans = {lane: self._roster.plan(lane) for lane in self._lanes}
        knows_fleet = self._fleet.age < self._service.settings.liveness_seconds
        return {lane: p for lane, p in plans.items() if p.refusal or (p.crews and knows_fleet)}

    async def _run(self, works: list[Work], sending: bool = True) -> list[Run]:
        """One run; or more, if a reply from Redis was lost. Operations are safe to repeat."""
        retry_outages = self._service.retry_outages
        for work in works:
            self._lanes.update(work.lanes)
        plans = await retry_outages(self._plans) if sending else {}
        news = self._roster.take_news(self._registry.revision.number)
        first, self._own = [*news, *self._own], []
        ops = [*first, *(op for work in works for op in work.ops)]
        runs: list[Run] = []
        answer = None
        while answer is None:
            run_id, send_by = secrets.token_hex(8), time.monotonic() + SEND_SECONDS
            entry, placed, answer = await retry_outages(
                partial(self._ledger.run, run_id, ops, plans)
            )
            runs.append(Run(entry, placed, send_by, [], []))
        runs[-1].works, runs[-1].replies = works, answer.replies[len(first) :]
        outdone = zip(news, answer.replies, strict=False)
        self._roster.postpone(op[1].id for op, reply in outdone if reply)
        self._follow_up(answer)
        return runs

    def _follow_up(self, answer: Answer) -> None:
        self._service.refusals.update(dict(answer.refusals))
        unplanned = not self._lanes.issuperset(answer.lanes)
        self._lanes = set(answer.lanes)
        if answer.more or unplanned or self._roster.has_news:
            self.later()

    async def _finish(self, entry: Entry, send_by: float) -> None:
        service, sends = self._service, entry.jobs("send")
        records = list(effects.records(entry, await self._courier.placements(sends)))
        await service.retry_outages(partial(evidence.append, service.bus, records, entry.id))
        published = self._published
        await self._courier.send(self._still_open(sends), send_by)
        await service.retry_outages(partial(self._announce, entry))
        published.append(entry.id)
        service.counts.update([event.kind for event in entry.events])
        for event in entry.events:
            if event.kind == "outcome":
                job, note = event.job, service.note_outcome
                note(job.id, job.trace, job.state, job.code, entry.at_ms - job.created)

    def _still_open(self, jobs: list[Job]) -> list[Job]:
        """A job that follows its own cancellation to the worker would run."""
        if closed := [job for job in jobs if self._overtaken.get(job.nonce)]:
            self.later(*(("unsent", {"worker": job.worker, "nonce": job.nonce}) for job in closed))
            return [job for job in jobs if not self._overtaken.get(job.nonce)]
        return jobs

    async def _announce(self, entry: Entry) -> None:
        bus = self._service.bus
        for subject, data in effects.announcements(entry, bus.sender):
            await bus.nats.publish(subject, data)
