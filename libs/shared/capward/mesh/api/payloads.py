"""The payloads service's commands, with the types of their answers."""

from typing import ClassVar, TypeVar

from capward.mesh.api.commands import Command

R = TypeVar("R")


class ToPayloads(Command[R], frozen=True):
    service: ClassVar[str] = "payloads"


class ReadPayloads(ToPayloads[list[bytes | None]], frozen=True):
    """None for a pointer that names nothing which a publisher of this tenant may read."""

    pointers: list[str]
    tenant: str


class EraseUploads(ToPayloads[None], frozen=True):
    """Answered once none of the tenant's uploads is left."""

    tenant: str
