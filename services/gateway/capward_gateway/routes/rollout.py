"""Moving to full enforcement, and explaining why work does not flow."""

from typing import Annotated

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.api.dispatcher import Explain, Explanation
from capward.mesh.api.registry import AdvanceRollout, CheckRollout, ReverseRollout, Rollout, Target
from capward_gateway.access import ADMINS, VIEWERS
from capward_gateway.routing import LARGE_SECONDS, Call, Routes

Phase = Annotated[int, msgspec.Meta(ge=1, le=3)]

routes = Routes()


class Aim(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`window_seconds` is how far back jobs are looked at."""

    phase: Phase | None = None
    grandfather: bool = False
    readiness: bool = True
    window_seconds: Annotated[int, msgspec.Meta(ge=0, le=10**9)] = 86400


class AdvanceBody(Aim, frozen=True):
    force: bool = False


class BackBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    phase: Phase | None = None


def _target(aim: Aim) -> Target:
    return msgspec.convert(aim, Target, from_attributes=True)


@routes.add("GET", "/rollout", VIEWERS)
async def check_rollout(call: Call, query: Aim) -> Rollout:
    """Say, from real traffic, who would break under full enforcement or in `phase`."""
    return await call.ask(CheckRollout(_target(query)), LARGE_SECONDS)


@routes.add("POST", "/rollout/advance", ADMINS, 409, body_optional=True)
async def advance_rollout(call: Call, body: AdvanceBody) -> Rollout:
    """Move to the next phase, or to `phase`. Refused while anything would break, unless forced."""
    found = await call.ask(
        AdvanceRollout(_target(body), body.force, actor=call.actor), LARGE_SECONDS
    )
    if not found.safe and not body.force:
        broken = sorted({each.subject for each in found.findings if each.breaks})
        more = f" and {len(broken) - 5} more" * (len(broken) > 5)
        raise RefusedError(
            Code.CONFLICT,
            f"phase {found.target} would break {', '.join(broken[:5])}{more}. Fix or force it.",
        )
    return found


@routes.add("POST", "/rollout/back", ADMINS, body_optional=True)
async def reverse_rollout(call: Call, body: BackBody) -> Rollout:
    """Go back one phase, or to `phase`. It needs only the registry."""
    return await call.ask(ReverseRollout(body.phase, actor=call.actor))


@routes.add("GET", "/explain/job/{job_id:path}", VIEWERS, 404)
async def explain_job(call: Call, job_id: str) -> Explanation:
    """Give every reason why a job does not run, for each worker."""
    return await call.ask(Explain("job", job_id))


@routes.add("GET", "/explain/worker/{worker_id:path}", VIEWERS, 404)
async def explain_worker(call: Call, worker_id: str) -> Explanation:
    """Give every reason why a worker gets no jobs, for each topic."""
    return await call.ask(Explain("worker", worker_id))


@routes.add("GET", "/explain/topic/{name:str}", VIEWERS)
async def explain_topic(call: Call, name: str) -> Explanation:
    """Give every reason why a topic's jobs do not run, for each worker."""
    return await call.ask(Explain("topic", name))
