"""What a backup needs of the evidence, beyond what an export does."""

import msgspec

from capward.mesh.api.evidence import ReadBatches
from capward_gateway.access import VIEWERS
from capward_gateway.routes.evidence import Place
from capward_gateway.routing import Call, Routes

routes = Routes()


class BatchesQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    start: Place = 0


class BatchList(msgspec.Struct, frozen=True):
    """Each item is a batch's id and its number of records. There are none past the log's end."""

    items: list[tuple[str, int]]


@routes.add("GET", "/evidence/batches", VIEWERS)
async def list_batches(call: Call, query: BatchesQuery) -> BatchList:
    """List the batches in which the leaves were appended, from the one numbered `start`.

    A batch with the id of an earlier one is a repeat, which searches pass over.
    """
    return BatchList(await call.ask(ReadBatches(query.start)))
