"""The dispatcher's wiring, and its answer to each command."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

import msgspec
from nats.aio.msg import Msg

from capward.errors import Code, RefusedError
from capward.mesh.api.commands import Listing
from capward.mesh.api.dispatcher import (
    AdmitJobs,
    ApplyReports,
    CancelJob,
    Cancellation,
    CountWaiting,
    DeadLetter,
    DeleteDeadLetter,
    Explain,
    JobView,
    ListDeadLetters,
    ListJobs,
    ListSamples,
    ReadJob,
    Report,
    RetryDeadLetter,
)
from capward.mesh.api.validator import JudgeOutputs, Receipt, Sample, Submission, SubmitJobs
from capward.mesh.base.backlog import BATCH_ITEMS
from capward.mesh.connect.fleet import FleetFollower
from capward.mesh.policy.authority import Change
from capward.mesh.protocol import packets, subjects
from capward.mesh.protocol.limits import MESSAGE_CHARS
from capward.mesh.protocol.names import is_id, quoted
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.mesh.runtime.verdicts import VerdictFollower
from capward.wire import mesh_pb2
from capward_dispatcher import jobs
from capward_dispatcher.clock import TICK_SECONDS, Clock
from capward_dispatcher.engine import Engine
from capward_dispatcher.explaining import Explainer
from capward_dispatcher.jobs import Job
from capward_dispatcher.ledger import Ledger, Op
from capward_dispatcher.roster import Roster
from capward_dispatcher.settings import Settings

STOP_SECONDS: Final = 1.0


def _no_job(job_id: str) -> RefusedError:
    return RefusedError(Code.NOT_FOUND, f"there is no job {quoted(job_id)}, or it has expired")


def _no_letter(job_id: str) -> RefusedError:
    return RefusedError(Code.NOT_FOUND, f"there is no dead letter for job {quoted(job_id)}")


def _withdrawal(job_id: str, actor: str, reason: str, early: bool) -> Op:
    said = {"message": reason[:MESSAGE_CHARS]} if reason else {}
    return "withdraw", {"id": job_id, "actor": actor, "early": early} | said


class Dispatcher:
    def __init__(
        self, service: Service[Settings], ledger: Ledger, engine: Engine, roster: Roster
    ) -> None:
        self._service = service
        self._ledger = ledger
        self._engine = engine
        self._roster = roster

    async def admit(self, command: AdmitJobs) -> list[object]:
        lanes = {jobs.lane_of(a.topic, a.requires) for a in command.admissions if not a.refusal}
        replies = await self._engine.do([("admit", each) for each in command.admissions], lanes)
        return [reply for reply in replies if reply]

    async def apply_reports(self, command: ApplyReports) -> None:
        ops: list[Op] = []
        for report in command.reports:
            if report.kind == "withdraw":
                ops.append(_withdrawal(report.id, report.sender, report.message, early=True))
            elif code := self._roster.distrust(report):
                self._service.refuse(code)
            else:
                ops.append(("report", report))
        replies = await self._engine.do(ops)
        unjudged: list[tuple[Report, str]] = [
            (report, topic)
            for (_, report), topic in zip(ops, replies, strict=True)
            if isinstance(topic, str)
        ]
        if unjudged:
            outputs = JudgeOutputs([(report.id, topic) for report, topic in unjudged])
            verdicts = await self._service.bus.ask(outputs)
            await self._engine.do(
                [
                    ("report", msgspec.structs.replace(report, verdict=verdict))
                    for (report, _), verdict in zip(unjudged, verdicts, strict=True)
                ]
            )
            for verdict in verdicts:
                if verdict.refusal:
                    self._service.refuse(verdict.refusal.code)

    async def cancel(self, command: CancelJob) -> Cancellation:
        op = _withdrawal(command.id, command.actor, command.reason, early=False)
        (reply,) = await self._engine.do([op])
        if not reply:
            raise _no_job(command.id)
        return msgspec.convert(reply, Cancellation)

    def _view(self, job: Job) -> JobView:
        return jobs.to_view(job, self._roster.why_waiting(job))

    async def read(self, command: ReadJob) -> JobView:
        (job,) = await self._ledger.jobs([command.id])
        if job is None:
            raise _no_job(command.id)
        return self._view(job)

    async def list_jobs(self, command: ListJobs) -> Listing[JobView]:
        page = await self._ledger.list_jobs(command)
        return Listing([self._view(job) for job in page.items], page.next_cursor)

    async def list_samples(self, command: ListSamples) -> list[Sample]:
        found = await self._ledger.recent(command.topic)
        return [Sample(job.id, job.input, job.output, job.wrapped) for job in found]

    async def count_waiting(self, _: CountWaiting) -> dict[str, int]:
        return await self._ledger.count_waiting()

    async def list_letters(self, command: ListDeadLetters) -> Listing[DeadLetter]:
        return await self._ledger.list_letters(command.limit, command.cursor)

    async def delete_letter(self, command: DeleteDeadLetter) -> None:
        op = ("forget_letter", {"id": command.id, "actor": command.actor})
        if not (await self._engine.do([op]))[0]:
            raise _no_letter(command.id)

    async def retry_letter(self, command: RetryDeadLetter) -> Receipt:
        (job,) = await self._ledger.jobs([command.id])
        if job is None or not await self._ledger.has_letter(job.id):
            raise _no_letter(command.id)
        if not job.request:
            raise RefusedError(job.code, job.message)
        request = job.job_request()
        # The same id each time, so that two operators who both retry start one job.
        request.job_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{job.id} {job.created}"))
        if request.meta.idempotency_key:
            request.meta.idempotency_key = ""
        again = Submission(
            request.SerializeToString(), job.trace, command.actor, job.wrapped, job.id, job.input
        )
        return (await self._service.bus.ask(SubmitJobs([again])))[0]

    async def on_query(self, message: Msg) -> mesh_pb2.Mesh:
        """`capward.job.get`."""
        ids = packets.parse(message.data).mesh.job_query.job_ids[:BATCH_ITEMS]
        if not ids:
            raise RefusedError(Code.INVALID_REQUEST, "name the jobs in mesh.job_query.job_ids")
        return await self._states(ids)

    async def on_withdrawal(self, message: Msg) -> mesh_pb2.Mesh:
        """`capward.job.withdraw`."""
        packet = packets.parse(message.data)
        said = packet.job_cancel
        if not is_id(said.job_id):
            raise RefusedError(Code.INVALID_ID, "name the job in job_cancel.job_id")
        await self.cancel(CancelJob(said.job_id, packets.actor_of(packet), said.reason))
        return await self._states([said.job_id])

    async def _states(self, ids: Sequence[str]) -> mesh_pb2.Mesh:
        states = (
            jobs.to_state(job, self._service.bus.sender, self._roster.why_waiting(job))
            if job
            else mesh_pb2.JobState(job_id=job_id[:MESSAGE_CHARS])
            for job_id, job in zip(ids, await self._ledger.jobs(ids), strict=True)
        )
        fitting = next(packets.split_by_bytes(states, mesh_pb2.JobState.ByteSize))
        return mesh_pb2.Mesh(job_states=mesh_pb2.JobStates(items=fitting))


async def wire(service: Service[Settings]) -> None:
    ledger = Ledger(service.redis(), service.settings)
    await service.retry_outages(ledger.open)
    registry = await RegistryCopy.start(service)

    def on_fleet(ids: set[str]) -> None:
        roster.update(ids)
        if ids:
            engine.later()

    def on_authority(changes: list[Change] | None) -> None:
        roster.on_authority(registry.authority, changes)
        engine.later()

    async def stop() -> None:
        with suppress(Exception):  # another replica then finishes what is left
            await asyncio.wait_for(clock.stop(), STOP_SECONDS)

    verdicts = VerdictFollower(service, registry)
    verdicts.on_change = lambda nodes: on_fleet(set(verdicts.on_nodes(nodes, fleet.view.workers)))
    fleet = FleetFollower(service.bus.nats, on_fleet)
    roster = Roster(registry.authority, fleet.view, verdicts)
    engine = Engine(service, registry, ledger, fleet, roster, verdicts)
    clock = Clock(service, engine, fleet, roster)
    registry.on_change(on_authority)
    await engine.open()
    await fleet.open()
    await verdicts.open()
    service.repeat(clock.tick, TICK_SECONDS)
    service.cleanup.push_async_callback(stop)
    service.ready_when(
        "the fleet's snapshot", lambda: fleet.age < service.settings.liveness_seconds
    )

    dispatcher = Dispatcher(service, ledger, engine, roster)
    await service.answer(AdmitJobs, dispatcher.admit)
    await service.answer(CancelJob, dispatcher.cancel)
    await service.answer(ReadJob, dispatcher.read)
    await service.answer(ListJobs, dispatcher.list_jobs)
    await service.answer(CountWaiting, dispatcher.count_waiting)
    await service.answer(ListDeadLetters, dispatcher.list_letters)
    await service.answer(RetryDeadLetter, dispatcher.retry_letter)
    await service.answer(DeleteDeadLetter, dispatcher.delete_letter)
    await service.answer(ListSamples, dispatcher.list_samples)
    await service.answer(Explain, Explainer(service.bus, registry, ledger, roster).explain)
    await service.serve(subjects.JOB_GET, dispatcher.on_query)
    await service.serve(subjects.JOB_WITHDRAW, dispatcher.on_withdrawal)
    while not fleet.view.epoch:  # a report cannot be weighed without knowing who is pinned
        await asyncio.sleep(0.01)
    await service.answer(ApplyReports, dispatcher.apply_reports)
