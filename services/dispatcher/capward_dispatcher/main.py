"""The dispatcher's wiring, and its answer to each command."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from nats.aio.msg import Msg

from capward.errors import Code, Refusal, RefusedError, UnavailableError
from capward.mesh.api.commands import Listing
from capward.mesh.api.dispatcher import (
    Admission,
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
    RetryDeadLetter,
)
from capward.mesh.api.validator import Receipt, Sample, Submission, SubmitJobs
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
from capward_dispatcher.closed_topics import ClosedTopics
from capward_dispatcher.engine import Engine
from capward_dispatcher.explain import Explainer
from capward_dispatcher.jobs import Job
from capward_dispatcher.operations import Admit, ApplyReport, Cancel, DeleteLetter, Operation
from capward_dispatcher.router import Router
from capward_dispatcher.settings import Settings
from capward_dispatcher.store import JobStore
from capward_dispatcher.ticker import TICK_SECONDS, Ticker
from capward_dispatcher.validation import OutputValidation

STOP_SECONDS: Final = 1.0


def _no_letter(job_id: str) -> RefusedError:
    return RefusedError(Code.NOT_FOUND, f"there is no dead letter for job {quoted(job_id)}")


class Dispatcher:
    def __init__(
        self, service: Service[Settings], store: JobStore, engine: Engine, router: Router
    ) -> None:
        self._service = service
        self._store = store
        self._engine = engine
        self._router = router

    async def admit(self, command: AdmitJobs) -> list[Receipt]:
        admissions = command.admissions
        replies = await self._engine.do_all([Admit(each) for each in admissions])
        if "copy_expired" in replies:  # the validator makes the copies again, and repeats the batch
            raise UnavailableError("a payload's copy expired before its job was stored")
        receipts = []
        for job, reply in zip(admissions, replies, strict=True):
            if reply is None and job.answered:
                receipts.append(Receipt(job.id, job.trace, "PENDING", None, job.warnings))
            elif isinstance(reply, Receipt):
                receipts.append(reply)
            elif isinstance(reply, Refusal) and job.answered:
                receipts.append(Receipt(job.id, job.trace, "DENIED", reply))
            elif isinstance(reply, Refusal):  # its submitter hears only of an outcome
                bare = Admission(
                    job.id, job.trace, job.actor, job.fingerprint, job.topic, refusal=reply
                )
                await self._engine.do_all([Admit(bare)])
        return receipts

    async def apply_reports(self, command: ApplyReports) -> None:
        ops: list[Operation[object]] = []
        for report in command.reports:
            if report.kind == "withdraw":
                ops.append(Cancel(report.id, report.sender, report.message, early=True))
            elif code := self._router.distrust(report):
                self._service.refuse(code)
            else:
                ops.append(ApplyReport(report))
        await self._engine.do_all(ops)

    async def cancel(self, command: CancelJob) -> Cancellation:
        op = Cancel(command.id, command.actor, command.reason[:MESSAGE_CHARS])
        if reply := await self._engine.do(op):
            return reply
        raise jobs.not_found(command.id)

    def _view(self, job: Job) -> JobView:
        return jobs.to_view(job, self._router.why_waiting(job))

    async def read(self, command: ReadJob) -> JobView:
        (job,) = await self._store.jobs([command.id])
        if job is None:
            raise jobs.not_found(command.id)
        return self._view(job)

    async def list_jobs(self, command: ListJobs) -> Listing[JobView]:
        page = await self._store.list_jobs(command)
        return Listing([self._view(job) for job in page.items], page.next_cursor)

    async def list_samples(self, command: ListSamples) -> list[Sample]:
        found = await self._store.samples(command.topic)
        return [Sample(job.id, job.input, job.output, job.wrapped) for job in found]

    async def count_waiting(self, _: CountWaiting) -> dict[str, int]:
        return await self._store.count_waiting()

    async def list_letters(self, command: ListDeadLetters) -> Listing[DeadLetter]:
        return await self._store.list_letters(command.limit, command.cursor)

    async def delete_letter(self, command: DeleteDeadLetter) -> None:
        if not await self._engine.do(DeleteLetter(command.id, command.actor)):
            raise _no_letter(command.id)

    async def retry_letter(self, command: RetryDeadLetter) -> Receipt:
        (job,) = await self._store.jobs([command.id])
        if job is None or not await self._store.has_letter(job.id):
            raise _no_letter(command.id)
        if not job.request:
            raise RefusedError(
                job.code, f"{job.message.rstrip('.')}. Its request was not kept: submit it again."
            )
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
            jobs.to_state(job, self._service.bus.sender, self._router.why_waiting(job))
            if job
            else mesh_pb2.JobState(job_id=job_id[:MESSAGE_CHARS])
            for job_id, job in zip(ids, await self._store.jobs(ids), strict=True)
        )
        fitting = next(packets.split_by_bytes(states, mesh_pb2.JobState.ByteSize))
        return mesh_pb2.Mesh(job_states=mesh_pb2.JobStates(items=fitting))


async def wire(service: Service[Settings]) -> None:
    store = JobStore(service.redis(), service.settings, service.report_bug)
    await service.retry_outages(store.open)
    registry = await RegistryCopy.start(service)

    def on_fleet(ids: set[str]) -> None:
        router.update(ids)
        if ids:
            engine.later()

    def on_authority(changes: list[Change] | None) -> None:
        router.on_authority(registry.authority, changes)
        engine.later()

    async def stop() -> None:
        with suppress(Exception):  # another replica then finishes what is left
            await asyncio.wait_for(ticker.stop(), STOP_SECONDS)

    def knows_fleet() -> bool:
        return fleet.age < service.settings.liveness_seconds

    verdicts = VerdictFollower(service, registry)
    verdicts.on_change = lambda nodes: on_fleet(set(verdicts.on_nodes(nodes, fleet.view.workers)))
    fleet = FleetFollower(service.bus.nats, on_fleet)
    router = Router(registry.authority, fleet.view, verdicts)
    engine = Engine(service, registry, store, router, verdicts, knows_fleet)
    ticker = Ticker(service, engine, fleet, router, store, OutputValidation(service, engine))
    registry.on_change(on_authority)
    await engine.open()
    await fleet.open()
    await verdicts.open()
    service.repeat(ticker.tick, TICK_SECONDS)
    service.repeat(ClosedTopics(registry, store, engine).step, 0)
    service.cleanup.push_async_callback(stop)
    service.ready_when("the fleet's snapshot", knows_fleet)

    dispatcher = Dispatcher(service, store, engine, router)
    await service.answer(AdmitJobs, dispatcher.admit)
    await service.answer(CancelJob, dispatcher.cancel)
    await service.answer(ReadJob, dispatcher.read)
    await service.answer(ListJobs, dispatcher.list_jobs)
    await service.answer(CountWaiting, dispatcher.count_waiting)
    await service.answer(ListDeadLetters, dispatcher.list_letters)
    await service.answer(RetryDeadLetter, dispatcher.retry_letter)
    await service.answer(DeleteDeadLetter, dispatcher.delete_letter)
    await service.answer(ListSamples, dispatcher.list_samples)
    await service.answer(Explain, Explainer(service.bus, registry, store, router).explain)
    await service.serve(subjects.JOB_GET, dispatcher.on_query)
    await service.serve(subjects.JOB_WITHDRAW, dispatcher.on_withdrawal)
    while not fleet.view.epoch:  # a report cannot be weighed without knowing who is pinned
        await asyncio.sleep(0.01)
    await service.answer(ApplyReports, dispatcher.apply_reports)
