"""The validator's ways in: the stream, requests on the bus, and the gateway. All meet here."""

import asyncio
from typing import Final

import msgspec
from google.protobuf.message import DecodeError
from nats.aio.msg import Msg

from capward.errors import Code, Refusal, RefusedError, UnavailableError
from capward.mesh import packets, streams, subjects
from capward.mesh.batching import Backlog
from capward.mesh.bus import REQUEST_SECONDS
from capward.mesh.commands import AdmitJobs, JudgeOutputs, Receipt, SubmitJob
from capward.mesh.intake import Arrival, Intake
from capward.mesh.limits import BATCH_ITEMS, PAGE_BYTES
from capward.mesh.replica import Replica
from capward.mesh.service import Service
from capward.mesh.times import now_ms
from capward.wire import cap_pb2, mesh_pb2
from capward.wire.packet_pb2 import BusPacket
from capward_validator import requests
from capward_validator.judging import Judge
from capward_validator.requests import Candidate
from capward_validator.rules import Rules
from capward_validator.vault import Vault

ANSWER_SECONDS: Final = REQUEST_SECONDS - 1
FULL_SHARE: Final = 0.7  # of the intake stream's bytes, past which jobs are refused
OVERLOADED: Final = Refusal(
    Code.OVERLOADED, "too many jobs are waiting to be judged. Slow down, or add validators."
)


class Asked(msgspec.Struct):
    candidates: list[Candidate]
    reply: "asyncio.Future[list[Receipt]]"


class Validator:
    def __init__(self, service: Service, judge: Judge) -> None:
        self._service = service
        self._judge = judge
        self._asked: Backlog[Asked] = Backlog()
        self._crowded = False
        service.stage(self._asked, self._on_requests, self._fail)

    async def _admit(self, candidates: list[Candidate]) -> list[Receipt]:
        admissions = await self._judge.inputs(candidates)
        receipts = await self._service.bus.ask(AdmitJobs(admissions))
        counts = self._service.counts
        counts["judged"] += len(admissions)
        for admission in admissions:
            if admission.refusal:
                self._service.refuse(admission.refusal.code)
            for warning in admission.warnings:
                counts[f"warned.{warning.code}"] += 1
        return receipts

    async def watch_intake(self) -> None:
        state = await streams.state_of(self._service.bus, streams.SUBMISSIONS)
        self._crowded = state.bytes > FULL_SHARE * streams.SUBMISSIONS.max_bytes

    async def on_stream(self, intake: Intake, arrivals: list[Arrival]) -> None:
        candidates, faults = [], []
        for arrival in arrivals:
            try:
                candidate = requests.from_packet(arrival)
            except RefusedError as error:
                faults.append(error.code)
                continue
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
                receipts = iter(await self._admit([c for a in waiting for c in a.candidates]))
                for asked in waiting:
                    own = [next(receipts) for _ in asked.candidates]
                    if not asked.reply.done():
                        asked.reply.set_result(own)

    async def _fail(self, batch: list[Asked]) -> None:
        for asked in batch:
            if not asked.reply.done():
                failure = "the validator failed on this job; its log says why"
                asked.reply.set_exception(RefusedError(Code.INTERNAL_ERROR, failure))

    async def _answered(self, candidates: list[Candidate]) -> list[Receipt]:
        for candidate in candidates:
            candidate.fields["answered"] = True
        asked = Asked(candidates, asyncio.get_running_loop().create_future())
        if not self._asked.put(asked):
            raise RefusedError(OVERLOADED.code, OVERLOADED.message)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await asked.reply
        except TimeoutError:
            raise UnavailableError("the job could not be stored in time") from None

    async def submit(self, command: SubmitJob) -> Receipt:
        given = command.submission
        try:
            request = cap_pb2.JobRequest.FromString(given.request)
        except DecodeError:
            raise RefusedError(Code.MALFORMED_PACKET, "that is not a JobRequest") from None
        candidate = requests.candidate(request, given.trace_id, given.actor, now_ms())
        candidate.fields |= {"wrapped": given.wrapped, "retry_of": given.retry_of}
        candidate.source = given.sealed or candidate.source
        return (await self._answered([candidate]))[0]

    async def on_request(self, message: Msg) -> None:
        """`capward.job.submit`: one JobRequest, or many in `mesh.submissions`."""
        try:
            packet = packets.parse(message.data)
            items = _items(packet)
        except RefusedError as error:
            self._service.refuse(error.code)
            raise
        actor, now = requests.bus_actor(packet.sender_id), now_ms()
        found: list[Candidate | Receipt] = []
        for item in items:
            try:
                trace_id = item.trace_id or packet.trace_id
                found.append(requests.candidate(item.request, trace_id, actor, now))
            except RefusedError as error:
                self._service.refuse(error.code)
                found.append(Receipt("", "", "DENIED", error.refusal))
        stored = iter(await self._answered([c for c in found if isinstance(c, Candidate)]))
        receipts = [each if isinstance(each, Receipt) else next(stored) for each in found]
        if subjects.is_inbox(message.reply):
            bus = self._service.bus
            reply = _reply(bus.sender, packet.trace_id, receipts, packet.HasField("job_request"))
            await bus.nats.publish(message.reply, reply)


def _items(packet: BusPacket) -> list[mesh_pb2.Submissions.Item]:
    if fault := packets.envelope_fault(packet):
        raise RefusedError(fault.code, fault.message)
    if packet.HasField("job_request"):
        return [mesh_pb2.Submissions.Item(request=packet.job_request)]
    if not 0 < len(packet.mesh.submissions.items) <= BATCH_ITEMS:
        raise RefusedError(
            Code.INVALID_REQUEST, f"send a job_request, or 1 to {BATCH_ITEMS} mesh.submissions"
        )
    return list(packet.mesh.submissions.items)


def _reply(sender: str, trace_id: str, receipts: list[Receipt], single: bool) -> bytes:
    packet = packets.envelope(sender, trace_id[:1024])
    room = PAGE_BYTES // len(receipts)  # the reply must be one packet
    for receipt in receipts:
        item = packet.mesh.receipts.items.add(
            job_id=receipt.job_id,
            trace_id=receipt.trace_id,
            status=packets.STATUS_OF[receipt.state],
        )
        if receipt.refusal or receipt.warnings:
            if receipt.refusal:
                item.refusal.CopyFrom(packets.refusal_to_wire(receipt.refusal))
            item.warnings.extend(map(packets.refusal_to_wire, receipt.warnings))
            for refusal in (*item.warnings, item.refusal):
                while item.ByteSize() > room and refusal.violations:
                    del refusal.violations[-1]
    if single:  # for clients that know only CAP's own messages
        first, result = packet.mesh.receipts.items[0], packet.job_result
        result.job_id, result.status, result.worker_id = first.job_id, first.status, sender
        result.error_code, result.error_message = first.refusal.code, first.refusal.message
    return packet.SerializeToString()


async def wire(service: Service) -> None:
    vault = Vault(service.redis(), service.settings.retention_seconds)
    judge = Judge(await Replica.start(service), Rules(service.bus), vault)
    validator = Validator(service, judge)
    await service.answer(JudgeOutputs, judge.outputs)
    await service.answer(SubmitJob, validator.submit)
    await service.serve(subjects.SUBMIT_REQUEST, validator.on_request)
    await service.consume(streams.SUBMISSIONS, validator.on_stream)
    service.repeat(validator.watch_intake, 0.5)
