"""Moving to full enforcement, and explaining why work does not flow."""

from typing import Annotated, Final

import msgspec
from litestar import get, post
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter

from capward.errors import Code, RefusedError
from capward.mesh.api.dispatcher import Explain, Explanation
from capward.mesh.api.registry import AdvanceRollout, CheckRollout, ReverseRollout, Rollout, Target
from capward_gateway.access import ADMINS, VIEWERS
from capward_gateway.calls import LARGE_SECONDS, Call
from capward_gateway.parsing import known_parameters_only

_WINDOW_SECONDS: Final = 86400
_MAX_WINDOW_SECONDS: Final = 10**9

Phase = Annotated[int, msgspec.Meta(ge=1, le=3)]


class AdvanceBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`window_seconds` is how far back jobs are looked at."""

    phase: Phase | None = None
    grandfather: bool = False
    readiness: bool = True
    window_seconds: Annotated[int, msgspec.Meta(ge=0, le=_MAX_WINDOW_SECONDS)] = _WINDOW_SECONDS
    force: bool = False


class BackBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    phase: Phase | None = None


@get("/rollout", roles=VIEWERS, guards=[known_parameters_only])
async def check_rollout(
    call: Call,
    *,
    phase: Annotated[int | None, QueryParameter(ge=1, le=3)] = None,
    grandfather: FromQuery[bool] = False,
    readiness: FromQuery[bool] = True,
    window_seconds: Annotated[int, QueryParameter(ge=0, le=_MAX_WINDOW_SECONDS)] = _WINDOW_SECONDS,
) -> Rollout:
    """Say, from real traffic, who would break under full enforcement or in `phase`."""
    target = Target(
        phase, grandfather=grandfather, readiness=readiness, window_seconds=window_seconds
    )
    return await call.ask(CheckRollout(target), LARGE_SECONDS)


@post("/rollout/advance", roles=ADMINS, status_code=200, errors=[409], body_optional=True)
async def advance_rollout(call: Call, data: JSONBody[AdvanceBody]) -> Rollout:
    """Move to the next phase, or to `phase`. Refused while anything would break, unless forced."""
    target = msgspec.convert(data, Target, from_attributes=True)
    found = await call.ask(
        AdvanceRollout(target, force=data.force, actor=call.actor), LARGE_SECONDS
    )
    if not found.safe and not data.force:
        broken = sorted({each.subject for each in found.findings if each.breaks})
        more = f" and {len(broken) - 5} more" * (len(broken) > 5)
        raise RefusedError(
            Code.CONFLICT,
            f"phase {found.target} would break {', '.join(broken[:5])}{more}. Fix or force it.",
        )
    return found


@post("/rollout/back", roles=ADMINS, status_code=200, body_optional=True)
async def reverse_rollout(call: Call, data: JSONBody[BackBody]) -> Rollout:
    """Go back one phase, or to `phase`. It needs only the registry."""
    return await call.ask(ReverseRollout(data.phase, actor=call.actor))


@get("/explain/job/{job_id:path}", roles=VIEWERS, confined=True, errors=[404, 409])
async def explain_job(call: Call, job_id: FromPath[str]) -> Explanation:
    """Give every reason why a job does not run. A tenant's key is told of no worker."""
    return await call.ask(Explain("job", job_id, call.tenant, call.sees_mesh))


@get("/explain/worker/{worker_id:path}", roles=VIEWERS, errors=[404])
async def explain_worker(call: Call, worker_id: FromPath[str]) -> Explanation:
    """Give every reason why a worker gets no jobs, for each topic."""
    return await call.ask(Explain("worker", worker_id, call.tenant, call.sees_mesh))


@get("/explain/topic/{name:str}", roles=VIEWERS, confined=True)
async def explain_topic(call: Call, name: FromPath[str]) -> Explanation:
    """Give every reason why a topic's jobs do not run. A tenant's key is told of no worker."""
    return await call.ask(Explain("topic", name, call.tenant, call.sees_mesh))
