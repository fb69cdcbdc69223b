"""Workers, as the projector sees them."""

from typing import Any

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.api.projector import ListWorkers
from capward.mesh.api.registry import PatchConfig
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.policy.authority import DEFAULT, DRAINED
from capward.mesh.protocol.names import is_worker_id, quoted
from capward_gateway.access import ADMINS, VIEWERS
from capward_gateway.fleet import Worker, view_of
from capward_gateway.parsing import Limit
from capward_gateway.routes.jobs import JobQuery, list_jobs
from capward_gateway.routing import Call, Routes

routes = Routes()


class WorkerQuery(msgspec.Struct, frozen=True):
    refused: bool = False
    limit: Limit = 50  # of a worker's jobs


class WorkerList(msgspec.Struct, frozen=True):
    items: list[Worker]


@routes.add("GET", "/workers", VIEWERS)
async def list_workers(call: Call, query: WorkerQuery) -> WorkerList:
    """List the fleet by id, or with `refused=true` the workers that are shut out."""
    workers = await call.ask(ListWorkers(refused=query.refused))
    now = now_ms()
    return WorkerList([view_of(call.gateway.registry.authority, worker, now) for worker in workers])


@routes.add("GET", "/workers/{worker_id:path}", VIEWERS, 404)
async def get_worker(call: Call, worker_id: str, query: WorkerQuery) -> Any:
    """Read one worker of the fleet, or with `refused=true` one that is shut out.

    With `/jobs` after the id, list that worker's latest jobs.
    """
    if worker_id.endswith("/jobs") and not await call.ask(ListWorkers(worker_id)):
        return await list_jobs(call, JobQuery(query.limit, worker=worker_id.removesuffix("/jobs")))
    found = await call.ask(ListWorkers(worker_id, query.refused)) if is_worker_id(worker_id) else []
    if not found:
        raise RefusedError(
            Code.NOT_FOUND,
            f"there is no worker {quoted(worker_id)}. A worker appears with its first heartbeat.",
        )
    return view_of(call.gateway.registry.authority, found[0], now_ms())


@routes.add("GET", "/drains", VIEWERS)
async def list_drains(call: Call) -> dict[str, Any]:
    """List the drained worker ids, each with the time when it was drained."""
    return (await call.gateway.registry.confirmed()).drained


@routes.add("PUT", "/drains/{worker_id:path}", ADMINS, 400)
async def drain_worker(call: Call, worker_id: str) -> None:
    """Send a worker no new jobs, until it is resumed. Those that it runs go on."""
    since = (await list_drains(call)).get(worker_id) or rfc3339(now_ms())
    await call.ask(PatchConfig("system", DEFAULT, {DRAINED: {worker_id: since}}, actor=call.actor))


@routes.add("DELETE", "/drains/{worker_id:path}", ADMINS, 404)
async def resume_worker(call: Call, worker_id: str) -> None:
    """Send a drained worker jobs again."""
    if worker_id not in await list_drains(call):
        raise RefusedError(Code.NOT_FOUND, f"worker {quoted(worker_id)} is not drained")
    await call.ask(PatchConfig("system", DEFAULT, {DRAINED: {worker_id: None}}, actor=call.actor))
