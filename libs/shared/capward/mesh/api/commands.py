"""Commands and events between services, with the types of their answers.

A command is answered by one replica of its service, with a value or a refusal. An event
goes to everyone who listens. Both travel as JSON in a BusPacket's `mesh.call`.
"""

from functools import cache
from typing import Any, ClassVar, Generic, TypeVar, get_args

import msgspec

R = TypeVar("R")
T = TypeVar("T")


class Value(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Event(Value, frozen=True):
    pass


class Command(Value, Generic[R], frozen=True):
    service: ClassVar[str]
    holds_work: ClassVar[bool] = False  # jobs wait for its answer, and it is safe to repeat

    @classmethod
    @cache
    def answer_decoder(cls) -> msgspec.json.Decoder[Any]:
        return msgspec.json.Decoder(get_args(vars(cls)["__orig_bases__"][0])[0])


class Listing(msgspec.Struct, Generic[T], frozen=True):
    """Newest first. Pass `next_cursor` back for more; it is None at the end."""

    items: list[T]
    next_cursor: int | None = None
