"""The projector's commands and events, with the types of their answers."""

from typing import ClassVar, TypeVar

import msgspec

from capward.mesh.api.commands import Command, Event
from capward.mesh.api.verifier import Handshake
from capward.mesh.policy.records import Flags
from capward.mesh.protocol.workers import WorkerSnapshot

R = TypeVar("R")


class ToProjector(Command[R], frozen=True):
    service: ClassVar[str] = "projector"


class StoreHandshakes(ToProjector[None], frozen=True):
    holds_work: ClassVar[bool] = True
    handshakes: list[Handshake]


class HandshakesStored(Event, frozen=True):
    handshakes: list[Handshake]


class ListWorkers(ToProjector[list[WorkerSnapshot]], frozen=True):
    """By id. Refused workers are no part of the fleet, and are listed on their own."""

    worker_id: str = ""
    refused: bool = False


# The rollout.


class WorkerPreview(msgspec.Struct, frozen=True):
    now: WorkerSnapshot
    then: WorkerSnapshot
    heartbeats: int
    bare_reports: int  # results, progress and cancels without its token
    heartbeat_token_only: bool
    shook_hands: bool  # whether or not the handshake counts


class PreviewWorkers(ToProjector[list[WorkerPreview]], frozen=True):
    flags: Flags


class IntakeFill(msgspec.Struct, frozen=True):
    """What waits in one intake stream for the service that reads it.

    `share` is of the nearest limit: the stream's bytes or, for submissions, CAPWARD_MAX_INTAKE.
    Where tenants share a stream, one limit is each one's packets, and `max_bytes` is -1.
    """

    reader: str
    messages: int
    bytes: int
    max_bytes: int
    share: float


class WorkerCounts(msgspec.Struct, frozen=True):
    """The workers that are online now."""

    standings: dict[str, int]
    unattested: int  # without a valid token, whether or not they are let in
    without_ready_topics: int
    by_topic: dict[str, int]  # those that can get its jobs


class ReadIntakes(ToProjector[dict[str, IntakeFill]], frozen=True):
    """As of a second ago. A stream that has not been made yet is left out."""


class CountWorkers(ToProjector[WorkerCounts], frozen=True):
    pass
