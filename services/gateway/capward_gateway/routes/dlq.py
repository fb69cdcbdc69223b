"""Dead letters: jobs that were refused or ran out of attempts."""

import msgspec

from capward.mesh.api.dispatcher import (
    DeadLetter,
    DeleteDeadLetter,
    ListDeadLetters,
    RetryDeadLetter,
)
from capward_gateway.access import ADMINS, VIEWERS
from capward_gateway.parsing import Cursor, Limit
from capward_gateway.routes.jobs import Accepted, accepted, known_id
from capward_gateway.routing import Call, Routes

routes = Routes()


class DeadLetterQuery(msgspec.Struct, frozen=True):
    limit: Limit = 100
    cursor: Cursor | None = None


class DeadLetterList(msgspec.Struct, frozen=True):
    items: list[DeadLetter]
    next_cursor: str | None


@routes.add("GET", "/dlq", VIEWERS)
async def list_dead_letters(call: Call, query: DeadLetterQuery) -> list[DeadLetter]:
    """List the newest dead letters, as a bare array."""
    return (await page_dead_letters(call, query)).items


@routes.add("GET", "/dlq/page", VIEWERS)
async def page_dead_letters(call: Call, query: DeadLetterQuery) -> DeadLetterList:
    """List dead letters in pages, newest first."""
    page = await call.ask(ListDeadLetters(query.limit, query.cursor))
    return DeadLetterList(page.items, None if page.next_cursor is None else str(page.next_cursor))


@routes.add("POST", "/dlq/{job_id:str}/retry", ADMINS, 400, 404, 409, 413, 429)
async def retry_dead_letter(call: Call, job_id: str) -> Accepted:
    """Submit the job again under a new id. If that is refused, the dead letter stays."""
    return accepted(await call.ask(RetryDeadLetter(known_id(job_id), call.actor)))


@routes.add("DELETE", "/dlq/{job_id:str}", ADMINS, 404)
async def delete_dead_letter(call: Call, job_id: str) -> None:
    """Remove a dead letter."""
    await call.ask(DeleteDeadLetter(known_id(job_id), call.actor))
