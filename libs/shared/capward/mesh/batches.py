"""How the log's records were grouped when they were appended.

That is how a repeat is told from a new record, so a copy of the log needs it too.
"""

from typing import Final

from capward.mesh.logbook import ToCollector

PAGE_BATCHES: Final = 20_000


class ReadBatches(ToCollector[list[tuple[str, int]]], frozen=True):
    """The id and the number of records of each, for one page from the batch numbered `start`."""

    start: int
