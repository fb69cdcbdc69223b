"""The write queue: whatever has arrived shares one compare-and-set.

The order is intent, compare-and-set, announcement, outcome, reply. After a conflict every
rule runs again on what is stored then, and an intent that has changed is recorded again.
A write is not begun once its sender has stopped waiting for it.
"""

import asyncio
import random
import secrets
import time
from collections.abc import Collection
from typing import Any, Final

import msgspec

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.base.backlog import Backlog
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.runtime.service import Service
from capward.mesh.transport import evidence
from capward.mesh.transport.evidence import Record
from capward_registry import journal
from capward_registry.keeper import Keeper
from capward_registry.state import Edit, Plan, Rule, State
from capward_registry.storage import Head

OUTAGE_SECONDS: Final = 3.0  # a batch waits this long for Redis or the evidence stream
PAUSE_SECONDS: Final = 0.05
OUTCOME_SECONDS: Final = 5.0  # a reply waits this long for the outcome to be recorded


class Pending(msgspec.Struct, eq=False):
    origin: journal.Origin
    rule: Rule
    documents: Collection[str]  # those that the rule reads beside authority
    deadline: float  # monotonic
    reply: "asyncio.Future[Any]"
    intents: dict[str, Record] = {}  # by target: the last that may be in the evidence
    recorded: list[Record] = []  # the last that are known to be


class Verdict(msgspec.Struct, frozen=True):
    """What one run of a write's rule gave."""

    write: Pending
    plan: Plan = Plan([])
    intents: list[Record] = []
    error: Exception | None = None


class Ending(msgspec.Struct, frozen=True):
    verdicts: list[Verdict]
    outcomes: list[Record]
    batch_id: str


def judge(state: State, writes: list[Pending], now: str) -> list[Verdict]:
    """Run each rule on what those before it would leave. A refusal costs only its own write."""
    verdicts = []
    for write in writes:
        try:
            if time.monotonic() > write.deadline:
                raise UnavailableError("the registry is busy, and changed nothing. Try again.")
            plan = write.rule(state)
            intents = journal.intents(write.origin, state, plan.edits, now)
        except Exception as error:  # raised again to whoever waits for the write
            verdicts.append(Verdict(write, error=error))
        else:
            verdicts.append(Verdict(write, plan, intents))
            state = state.apply(plan.edits)
    return verdicts


def _outcomes(verdict: Verdict, head: Head | None, in_doubt: bool, now: str) -> list[Record]:
    applied = {intent.detail["target"] for intent in verdict.intents}
    outcomes = []
    for target, intent in verdict.write.intents.items():
        if head and target in applied:
            done = journal.outcome(intent, now, "applied", epoch=head.epoch, revision=head.number)
        elif isinstance(verdict.error, RefusedError):
            done = journal.outcome(intent, now, "refused", verdict.error.code)
        elif verdict.error:
            done = journal.outcome(
                intent, now, "unknown" if in_doubt else "failed", Code.UNAVAILABLE
            )
        else:
            done = journal.outcome(intent, now, "unchanged")
        outcomes.append(done)
    return outcomes


class Writer:
    def __init__(self, service: Service, keeper: Keeper) -> None:
        self._service = service
        self._keeper = keeper
        self._writes: Backlog[Pending] = Backlog()
        self._endings: Backlog[Ending] = Backlog()
        service.stage(self._writes, self._run)
        service.stage(self._endings, self._conclude)

    async def write(
        self, action: str, actor: str, rule: Rule, deadline: float, documents: Collection[str] = ()
    ) -> Any:
        """Return the plan's answer once the change is stored, announced and in the evidence."""
        origin = journal.Origin(action, actor, secrets.token_hex(12))
        reply = asyncio.get_running_loop().create_future()
        if not self._writes.put(Pending(origin, rule, documents, deadline, reply)):
            raise UnavailableError("the registry is busy, and changed nothing. Try again.")
        try:
            return await asyncio.wait_for(reply, deadline + OUTCOME_SECONDS - time.monotonic())
        except TimeoutError:
            raise UnavailableError("the registry cannot confirm the change. Try again.") from None

    async def _run(self, writes: list[Pending]) -> None:
        sent: dict[str, tuple[list[Verdict], Head]] = {}  # by write id: what Redis may have taken
        patience = time.monotonic() + OUTAGE_SECONDS
        head: Head | None = None
        unanswered = False
        while True:
            try:
                if done := await self._attempt(writes, sent):
                    verdicts, head = done
                    break
                await asyncio.sleep(random.uniform(0, PAUSE_SECONDS / 5))
            except Exception as error:
                outage = self._service.is_outage(error)
                unanswered = bool(sent)
                if not outage or time.monotonic() > patience:
                    verdicts = [Verdict(write, error=error) for write in writes]
                    break
                await asyncio.sleep(PAUSE_SECONDS)
        now = rfc3339(now_ms())
        outcomes = [done for v in verdicts for done in _outcomes(v, head, unanswered, now)]
        ending = Ending(verdicts, outcomes, secrets.token_hex(12))
        if head is None:  # nothing to confirm, so nobody need wait for the evidence
            _reply(verdicts)
        while outcomes and not self._endings.put(ending):
            await asyncio.sleep(PAUSE_SECONDS)

    async def _attempt(
        self, writes: list[Pending], sent: dict[str, tuple[list[Verdict], Head]]
    ) -> tuple[list[Verdict], Head | None] | None:
        """The verdicts, and the head that stored them if any; None after a conflict."""
        base = await self._keeper.current({key for write in writes for key in write.documents})
        for write_id in sent.keys() & base.head.writes:
            await self._keeper.announce()
            return sent[write_id]
        verdicts = judge(base.state, writes, rfc3339(now_ms()))
        edits: list[Edit] = [edit for verdict in verdicts for edit in verdict.plan.edits]
        if not edits:
            return verdicts, None
        await self._record_intents(verdicts)
        write_id = secrets.token_hex(8)
        sent[write_id] = verdicts, base.head.after(write_id, ())
        stored = await self._keeper.commit(base, write_id, edits)
        return (verdicts, stored.head) if stored else None

    async def _record_intents(self, verdicts: list[Verdict]) -> None:
        fresh = [
            verdict
            for verdict in verdicts
            if [r.detail for r in verdict.intents] != [r.detail for r in verdict.write.recorded]
        ]
        for verdict in fresh:
            verdict.write.intents |= {intent.detail["target"]: intent for intent in verdict.intents}
        await evidence.append(self._service.bus, [r for verdict in fresh for r in verdict.intents])
        for verdict in fresh:
            verdict.write.recorded = verdict.intents

    async def _conclude(self, endings: list[Ending]) -> None:
        while endings:  # shortened as we go, since an outage runs this again with the same list
            await evidence.append(self._service.bus, endings[0].outcomes, endings[0].batch_id)
            _reply(endings.pop(0).verdicts)


def _reply(verdicts: list[Verdict]) -> None:
    for verdict in verdicts:
        if verdict.write.reply.done():
            continue
        if verdict.error:
            verdict.write.reply.set_exception(verdict.error)
        else:
            verdict.write.reply.set_result(verdict.plan.answer)
