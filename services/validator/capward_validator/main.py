"""The validator's ways in: the stream, requests on the bus, and the gateway. All meet here."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Final, TypeVar

import msgspec
from nats.aio.msg import Msg

from capward.errors import Code, Refusal, RefusedError, UnavailableError
from capward.mesh.api import receipts
from capward.mesh.api.dispatcher import AdmitJobs
from capward.mesh.api.validator import JudgeOutputs, Receipt, SubmitJobs, TrySchema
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
from capward_validator.judging import Judge
from capward_validator.payload_store import PayloadStore
from capward_validator.requests import Candidate
from capward_validator.rules import Rules
from capward_validator.settings import Settings

T = TypeVar("T")

ANSWER_SECONDS: Final = REQUEST_SECONDS - 1
FULL_SHARE: Final = 0.7  # of the intake stream's bytes, past which jobs are refused
RESERVE_SHARE: Final = 1.5  # of the evidence budget, up to which refusals are recorded
OVERLOADED: Final = Refusal(
    Code.OVERLOADED, "too many jobs are waiting to be judged. Slow down, or add validators."
)


class Asked(msgspec.Struct):
    candidates: list[Candidate]
    reply: "asyncio.Future[list[Receipt]]"


class Validator:
    def __init__(self, service: Service[Settings], judge: Judge) -> None:
        self._service = service
        self._judge = judge
        self._asked: Backlog[Asked] = Backlog()
        self._unanswered = 0  # jobs whose submitters wait
        self._crowded = False
        self._spent = 0.0  # the share of the evidence budget
        service.stage(self._asked, self._on_requests, self._fail)

    async def _admit(self, candidates: list[Candidate]) -> list[Receipt]:
        admissions = await self._judge.inputs(candidates)
        answers = await self._service.bus.ask(AdmitJobs(admissions))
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
        return answers

    async def watch_intake(self) -> None:
        state = await streams.state_of(self._service.bus, streams.SUBMISSIONS)
        self._crowded = state.bytes > FULL_SHARE * streams.SUBMISSIONS.max_bytes

    async def watch_evidence(self) -> None:
        state = await streams.state_of(self._service.bus, streams.EVIDENCE)
        self._spent = state.bytes / self._service.settings.evidence_bytes

    async def on_stream(self, intake: Intake, arrivals: list[Arrival]) -> None:
        if self._spent >= RESERVE_SHARE:
            raise UnavailableError(evidence.OVER_BUDGET.message)
        candidates, faults = [], []
        for arrival in arrivals:
            try:
                candidate = requests.from_packet(arrival)
            except RefusedError as error:
                faults.append(error.code)
                continue
            if self._spent >= 1:
                candidate.fault = candidate.fault or evidence.OVER_BUDGET
            if self._crowded or arrival.behind > self._service.settings.max_intake:
                candidate.fault = candidate.fault or OVERLOADED
            candidates.append(candidate)
        if candidates:
            await self._admit(candidates)
        self._service.refusals.update(faults)
        await intake.ack(arrivals)

    async def _on_requests(self, batch: list[Asked]) -> None:
        for group in packets.split_by_bytes(batch, lambda a: len(a.candidates), BATCH_ITEMS):
            if waiting := [asked for asked in group if not asked.reply.done()]:
                answers = iter(await self._admit([c for a in waiting for c in a.candidates]))
                for asked in waiting:
                    own = [next(answers) for _ in asked.candidates]
                    if not asked.reply.done():
                        asked.reply.set_result(own)

    async def _fail(self, batch: list[Asked]) -> None:
        for asked in batch:
            if not asked.reply.done():
                failure = "the validator failed on this job; its log says why"
                asked.reply.set_exception(RefusedError(Code.INTERNAL_ERROR, failure))

    async def _answered(self, candidates: list[Candidate]) -> list[Receipt]:
        if self._spent >= 1:
            self._service.refuse(evidence.OVER_BUDGET.code, len(candidates))
            raise RefusedError(evidence.OVER_BUDGET.code, evidence.OVER_BUDGET.message)
        for candidate in candidates:
            candidate.fields["answered"] = True
        asked = Asked(candidates, asyncio.get_running_loop().create_future())
        if self._unanswered >= self._service.settings.max_intake or not self._asked.put(asked):
            self._service.refuse(OVERLOADED.code, len(candidates))
            raise RefusedError(OVERLOADED.code, OVERLOADED.message)
        self._unanswered += len(candidates)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await asked.reply
        except TimeoutError:
            raise UnavailableError("the job could not be stored in time") from None
        finally:
            self._unanswered -= len(candidates)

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
                for each in await self._judge.inputs(candidates, seal=False)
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
    judge = Judge(await RegistryCopy.start(service), Rules(service.bus), store)
    validator = Validator(service, judge)
    await service.answer(JudgeOutputs, judge.outputs)
    await service.answer(TrySchema, judge.try_schema)
    await service.answer(SubmitJobs, validator.submit)
    await service.serve(subjects.SUBMIT_REQUEST, validator.on_request)
    await service.consume(streams.SUBMISSIONS, validator.on_stream)
    service.repeat(validator.watch_intake, 0.5)
    service.repeat(validator.watch_evidence, 0.25)
