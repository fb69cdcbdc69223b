"""The dispatcher's answer to each command from another service."""

import uuid
from functools import partial
from typing import Final

from msgspec.structs import replace

from capward.errors import Code, Refusal, RefusedError
from capward.mesh.api.commands import Listing
from capward.mesh.api.dispatcher import (
    Admission,
    AdmitJobs,
    Admitted,
    ApplyReports,
    CancelJob,
    Cancellation,
    DeleteDeadLetter,
    JobView,
    ListJobs,
    ListSamples,
    ReadJob,
    RetryDeadLetter,
)
from capward.mesh.api.validator import Receipt, Sample, Submission, SubmitJobs
from capward.mesh.protocol.limits import MESSAGE_CHARS
from capward.mesh.protocol.names import ALL_TENANTS
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward_dispatcher import jobs
from capward_dispatcher.engine import Engine
from capward_dispatcher.operations import Admit, ApplyReport, Cancel, DeleteLetter, Operation
from capward_dispatcher.queries import Queries
from capward_dispatcher.router import Router

REMOVING: Final = Refusal(Code.FORBIDDEN, "the tenant is being removed")


class Handlers:
    def __init__(
        self,
        service: Service,
        registry: RegistryCopy,
        queries: Queries,
        engine: Engine,
        router: Router,
    ) -> None:
        self._service = service
        self._registry = registry
        self._queries = queries
        self._engine = engine
        self._router = router

    def _to_admit(self, job: Admission) -> Admit:
        tenant = self._registry.authority.tenants.get(job.tenant)
        if tenant and tenant.removing:
            return Admit(replace(job, refusal=REMOVING), unstored=True)
        is_shed = job.refusal is not None and job.refusal.code == Code.QUOTA_EXCEEDED
        return Admit(job, tenant.quotas if tenant else None, is_shed)

    async def admit(self, command: AdmitJobs) -> Admitted:
        admissions = command.admissions
        replies = await self._engine.do_all([self._to_admit(each) for each in admissions])
        receipts, again = [], []
        for position, (job, reply) in enumerate(zip(admissions, replies, strict=True)):
            if reply is None:
                if job.answered:
                    receipts.append(
                        Receipt(job.id, job.trace, "PENDING", None, job.warnings, job.tenant)
                    )
            elif isinstance(reply, Receipt):
                receipts.append(reply)
            elif not isinstance(reply, Refusal):
                again.append(position)
            elif job.answered:
                receipts.append(Receipt(job.id, job.trace, "DENIED", reply, tenant=job.tenant))
            else:  # its submitter hears only of an outcome
                known = job.id, job.tenant, job.trace, job.actor, job.fingerprint, job.topic
                await self._engine.do_all([Admit(Admission(*known, refusal=reply))])
        return Admitted(receipts, again)

    async def apply_reports(self, command: ApplyReports) -> None:
        ops: list[Operation[object]] = []
        for report in command.reports:
            if report.kind == "withdraw":
                said = report.sender, report.message
                ops.append(Cancel(report.id, report.tenant, *said, early=True))
            elif code := self._router.distrust(report):
                self._service.refuse(code)
            else:
                ops.append(ApplyReport(report))
        results = (report.at_ms for report in command.reports if report.kind == "result")
        self._engine.bus_clock.passed(max(results, default=0))
        await self._engine.do_all(ops)

    async def cancel(self, command: CancelJob) -> Cancellation:
        op = Cancel(command.id, command.tenant, command.actor, command.reason[:MESSAGE_CHARS])
        reply = await self._engine.do(op)
        if isinstance(reply, Cancellation):
            return reply
        raise jobs.ambiguous(command.id) if reply else jobs.not_found(command.id)

    async def read(self, command: ReadJob) -> JobView:
        job = await self._queries.find(command.id, command.tenant)
        return jobs.to_view(job, self._router.why_waiting(job, shows_fleet=command.shows_fleet))

    async def list_jobs(self, command: ListJobs) -> Listing[JobView]:
        page = await self._queries.list_jobs(command)
        why = partial(self._router.why_waiting, shows_fleet=command.tenant == ALL_TENANTS)
        return Listing([jobs.to_view(job, why(job)) for job in page.items], page.next_cursor)

    async def list_samples(self, command: ListSamples) -> list[Sample]:
        found = await self._queries.samples(command.topic)
        return [Sample(job.id, job.input, job.output, job.wrapped) for job in found]

    async def delete_letter(self, command: DeleteDeadLetter) -> None:
        job = await self._queries.dead_letter(command.id, command.tenant)
        if not await self._engine.do(DeleteLetter(job.id, job.tenant, command.actor)):
            raise jobs.no_letter(command.id)

    async def retry_letter(self, command: RetryDeadLetter) -> Receipt:
        job = await self._queries.dead_letter(command.id, command.tenant)
        if not job.request:
            raise RefusedError(
                job.code, f"{job.message.rstrip('.')}. Its request was not kept: submit it again."
            )
        request = job.job_request()
        # The same id each time, so that two operators who both retry start one job.
        request.job_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{job.id} {job.created}"))
        if request.meta.idempotency_key:
            request.meta.idempotency_key = ""
        caller = replace(command.caller, tenant=job.tenant)
        source = job.input or job.original
        again = Submission(
            request.SerializeToString(), job.trace, caller, job.wrapped, job.id, source
        )
        return (await self._service.bus.ask(SubmitJobs([again])))[0]
