"""The format numbers of stored data.

Each store has a list of migrations, to which releases only add. Migration N, counted from 1,
takes format N to N + 1, so the current format is the length of the list plus one.
"""

from collections.abc import Callable, Sequence, Sized
from typing import Any, TypeVar

import msgspec

from capward.mesh.base.errors import SetupError

M = TypeVar("M")
JsonMigration = Callable[[dict[str, Any]], dict[str, Any]]


class Versioned(msgspec.Struct):
    """The one field that a JSON document has in every format."""

    format: int


def current(migrations: Sized) -> int:
    return len(migrations) + 1


def pending(store: object, found: int | str, migrations: Sequence[M]) -> Sequence[M]:
    """The migrations that data of format `found` still needs. Raise SetupError if it is unknown."""
    if str(found) not in map(str, range(1, current(migrations) + 1)):
        raise SetupError(
            f"{store} has format {found}; this release reads {current(migrations)}. "
            "Run the release that wrote it, or a later one."
        )
    return migrations[int(found) - 1 :]


def migrate_json(store: object, text: bytes, migrations: Sequence[JsonMigration]) -> dict[str, Any]:
    """Decode a document with a `format` field, and bring it to the current format in memory."""
    steps = pending(store, msgspec.json.decode(text, type=Versioned).format, migrations)
    document = msgspec.json.decode(text, type=dict[str, Any])
    for migration in steps:
        document = migration(document)
    return document | {"format": current(migrations)}
