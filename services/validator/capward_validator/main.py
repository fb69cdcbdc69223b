"""The validator's ways in: the stream, requests on the bus, and the gateway. All meet here."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Final, TypeVar

import msgspec
from nats.aio.msg import Msg

from capward.errors import Code, Refusal, RefusedError, UnavailableError
from capward.mesh.api import receipts
from capward.mesh.api.dispatcher import AdmitJobs
from capward.mesh.api.validator import Receipt, SubmitJobs, TrySchema, ValidateOutputs
from capward.mesh.base.backlog import BATCH_ITEMS, Backlog
from capward.mesh.base.times import now_ms
from capward.mesh.protocol import packets, subjects
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.mesh.transport import evidence, streams
from capward.mesh.transport.bus import REQUEST_SECONDS
from capward.mesh.transport.intake import Arrival, Intake
from capward.wire import mesh_pb2
from capward_validator import requests
from capward_validator.payload_store import PayloadStore
from capward_validator.requests import Candidate
from capward_validator.rules import Rules
from capward_validator.settings import Settings
from capward_validator.validation import FAILED, Validation

T = TypeVar("T")

ANSWER_SECONDS: Final = REQUEST_SECONDS - 1
FULL_SHARE: Final = 0.7  # of the intake stream's bytes, past which jobs are refused
SPARED_SHARE: Final = 1 / 16  # of a batch in a flood: jobs of other topics that still pass
RESERVE_SHARE: Final = 1.5  # of the evidence budget, up to which refusals are recorded
OVERLOADED: Final = Refusal(
    Code.OVERLOADED, "too many jobs are waiting to be judged. Slow down, or add validators."
)


class Submitted(msgspec.Struct):
    """Jobs that are answered, or acknowledged, together."""

    candidates: list[Candidate]
    stored: "asyncio.Future[None]"


def _spared_topics(candidates: list[Candidate]) -> set[str]:
    """Those with so few jobs in the batch that they are not what fills the stream."""
    room, spared = SPARED_SHARE * len(candidates), set()
    for topic, count in reversed(Counter(each.topic for each in candidates).most_common()):
        if (room := room - count) >= 0:
            spared.add(topic)
    return spared


class Validator:
    def __init__(self, service: Service[Settings], validation: Validation) -> None:
        self._service = service
        self._validation = validation
        self._requests: Backlog[Submitted] = Backlog()
        self._slow: Backlog[Submitted] = Backlog()  # those with a payload that is slow to check
        self._unanswered: Counter[str] = Counter()  # by topic: jobs whose submitters wait
        self._crowded = False
        self._spent = 0.0  # the share of the evidence budget
        service.stage(self._requests, partial(self._on_requests, patient=False), self._fail)
        service.stage(self._slow, partial(self._on_requests, patient=True), self._fail)

    async def _admit(self, candidates: list[Candidate], *, patient: bool) -> None:
        """Each is then stored, unless its payload is slow to check."""
        found = await self._validation.inputs(candidates, patient=patient)
        admissions = [admission for admission in found if admission]
        answers = iter(await self._service.bus.ask(AdmitJobs(admissions)) if admissions else ())
        for candidate, admission in zip(candidates, found, strict=True):
            if admission:
                candidate.is_stored = True
                candidate.receipt = next(answers) if admission.answered else None
        counts, log = self._service.counts, self._service.job_log
        counts["judged"] += len(admissions)
        for job in admissions:
            if job.refusal:
                self._service.refuse(job.refusal.code)
                log.trouble(
                    "job refused", job.id, job.trace, topic=job.topic, code=job.refusal.code
                )
            elif log.everything:
                log.step("job passed", job.id, job.trace, topic=job.topic)
            for warning in job.warnings:
                counts[f"warned.{warning.code}"] += 1
                log.trouble("job warned", job.id, job.trace, topic=job.topic, code=warning.code)

    async def watch_intake(self) -> None:
        state = await streams.state_of(self._service.bus, streams.SUBMISSIONS)
        self._crowded = state.bytes > FULL_SHARE * streams.SUBMISSIONS.max_bytes

    async def watch_evidence(self) -> None:
        state = await streams.state_of(self._service.bus, streams.EVIDENCE)
        self._spent = state.bytes / self._service.settings.evidence_bytes

    async def on_stream(self, intake: Intake, arrivals: list[Arrival]) -> None:
        if self._spent >= RESERVE_SHARE:
            raise UnavailableError(evidence.OVER_BUDGET.message)
        jobs, done, faults = [], [], []
        for arrival in arrivals:
            try:
                jobs.append((arrival, requests.from_packet(arrival)))
            except RefusedError as error:
                faults.append(error.code)
                done.append(arrival)
        candidates, limit = [each for _, each in jobs], self._service.settings.max_intake
        spared = None
        for arrival, candidate in jobs:
            if self._spent >= 1:
                candidate.fault = candidate.fault or evidence.OVER_BUDGET
            if self._crowded or arrival.behind > limit:
                spared = _spared_topics(candidates) if spared is None else spared
                if candidate.topic not in spared:
                    candidate.fault = candidate.fault or OVERLOADED
        if candidates:
            await self._admit(candidates, patient=False)
        self._service.refusals.update(faults)
        for arrival, candidate in jobs:
            if candidate.is_stored:
                done.append(arrival)
            else:
                self._service.spawn(self._admit_slowly(intake, arrival, candidate))
        await intake.ack(done)

    async def _admit_slowly(self, intake: Intake, arrival: Arrival, candidate: Candidate) -> None:
        submitted = Submitted([candidate], asyncio.get_running_loop().create_future())
        if not self._slow.put(submitted):
            intake.release(arrival)
            return
        with suppress(RefusedError):
            await submitted.stored
        await self._service.retry_outages(partial(intake.ack, [arrival]))

    async def _on_requests(self, batch: list[Submitted], *, patient: bool) -> None:
        size = 1 if patient else BATCH_ITEMS
        for group in packets.split_by_bytes(batch, lambda each: len(each.candidates), size):
            waiting = [each for each in group if not each.stored.done()]
            if left := [c for each in waiting for c in each.candidates if not c.is_stored]:
                await self._admit(left, patient=patient)
            for each in waiting:
                if not all(candidate.is_stored for candidate in each.candidates):
                    self._slow.put(each)
                elif not each.stored.done():
                    each.stored.set_result(None)

    async def _fail(self, batch: list[Submitted]) -> None:
        for each in batch:
            if not each.stored.done():
                each.stored.set_exception(RefusedError(FAILED.code, FAILED.message))

    def _has_room(self, topics: Iterable[str]) -> bool:
        """Past the limit, there is a little more for topics that have no part in it."""
        limit, waiting = self._service.settings.max_intake, self._unanswered.total()
        is_spared = self._unanswered.keys().isdisjoint(topics)
        return waiting < limit or (is_spared and waiting < 2 * limit)

    async def _answered(self, candidates: list[Candidate]) -> list[Receipt]:
        if self._spent >= 1:
            self._service.refuse(evidence.OVER_BUDGET.code, len(candidates))
            raise RefusedError(evidence.OVER_BUDGET.code, evidence.OVER_BUDGET.message)
        for candidate in candidates:
            candidate.fields["answered"] = True
        submitted = Submitted(candidates, asyncio.get_running_loop().create_future())
        topics = Counter(each.topic for each in candidates)
        if not (self._has_room(topics) and self._requests.put(submitted)):
            self._service.refuse(OVERLOADED.code, len(candidates))
            raise RefusedError(OVERLOADED.code, OVERLOADED.message)
        self._unanswered += topics
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await submitted.stored
        except TimeoutError:
            raise UnavailableError("the job could not be stored in time") from None
        finally:
            self._unanswered -= topics
        return [each.receipt for each in candidates if each.receipt]

    async def _receipts(self, items: Iterable[T], read: Callable[[T], Candidate]) -> list[Receipt]:
        found: list[Candidate | Receipt] = []
        for item in items:
            try:
                found.append(read(item))
            except RefusedError as error:
                self._service.refuse(error.code)
                found.append(Receipt("", "", "DENIED", error.refusal))
        stored = iter(await self._answered([c for c in found if isinstance(c, Candidate)]))
        return [each if isinstance(each, Receipt) else next(stored) for each in found]

    async def submit(self, command: SubmitJobs) -> list[Receipt]:
        now = now_ms()
        if command.dry_run:
            candidates = [requests.from_submission(each, now) for each in command.submissions]
            return [
                Receipt(
                    "", "", "DENIED" if each.refusal else "PENDING", each.refusal, each.warnings
                )
                for each in await self._validation.inputs(candidates, patient=True, dry_run=True)
                if each
            ]
        return await self._receipts(command.submissions, lambda s: requests.from_submission(s, now))

    async def on_request(self, message: Msg) -> None:
        """`capward.job.submit`."""
        try:
            packet = packets.parse(message.data)
            items = receipts.items_of(packet)
        except RefusedError as error:
            self._service.refuse(error.code)
            raise
        actor, now = packets.actor_of(packet), now_ms()

        def read(item: mesh_pb2.Submissions.Item) -> Candidate:
            trace_id = item.trace_id or packet.trace_id
            return requests.candidate(item.request, trace_id, actor, now, item.payload)

        bus = self._service.bus
        reply = receipts.reply_to(packet, bus.sender, await self._receipts(items, read))
        if subjects.is_inbox(message.reply):
            await bus.nats.publish(message.reply, reply)


async def wire(service: Service[Settings]) -> None:
    store = PayloadStore(service.redis())
    validation = Validation(
        await RegistryCopy.start(service), Rules(service.bus), store, service.report_bug
    )
    validator = Validator(service, validation)
    await service.answer(ValidateOutputs, validation.outputs)
    await service.answer(TrySchema, validation.try_schema)
    await service.answer(SubmitJobs, validator.submit)
    await service.serve(subjects.SUBMIT_REQUEST, validator.on_request)
    await service.consume(streams.SUBMISSIONS, validator.on_stream)
    service.repeat(validator.watch_intake, 0.5)
    service.repeat(validator.watch_evidence, 0.25)
