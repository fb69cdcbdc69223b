"""Payloads in pieces over NATS, for `capward.client` and `capward.worker`.

This keeps no state: the store joins the pieces, so any replica may take any request. A reply names
no pointer, so it cannot pass for a request if its caller has it sent to a subject that is served.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from nats.aio.msg import Msg
from nats.errors import Error as NatsError

from capward.errors import Code, Refusal, RefusedError
from capward.mesh.protocol import names, packets, payloads, subjects
from capward.mesh.protocol.limits import PIECE_BYTES, PIECE_ITEMS
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.wire.mesh_pb2 import Pieces
from capward.wire.packet_pb2 import BusPacket
from capward_payloads.operations import (
    Answer,
    Delete,
    Found,
    Operation,
    Party,
    Publisher,
    Read,
    Worker,
    Write,
)
from capward_payloads.settings import Settings
from capward_payloads.store import PayloadStore

UPLOAD_MS: Final = 3_600_000  # an upload waits this long for its job
READ_ROOM: Final = PIECE_BYTES // 2  # past this, another read would seldom fit the reply
_MISSING: Final = Refusal(Code.PAYLOAD_MISSING, "there is no such payload, or it has expired")


async def serve(service: Service[Settings], registry: RegistryCopy, store: PayloadStore) -> None:
    async def respond(message: Msg) -> None:
        if not subjects.is_inbox(message.reply):
            return
        try:
            packet = packets.parse(message.data)
            party = await party_of(message, packet.sender_id)
            operations = _operations(party, packet.mesh.pieces.items)
        except RefusedError as error:
            service.refuse(error.code)
            raise
        reply = packets.envelope(service.bus.sender, service.bus.sender)
        _fill(reply, await store.apply(party, operations, READ_ROOM))
        with suppress(NatsError):  # the caller asks again
            await service.bus.nats.publish(message.reply, reply.SerializeToString())

    async def party_of(message: Msg, sender: str) -> Party:
        if message.subject.startswith(subjects.WORKER_PAYLOAD):
            return _worker(message.subject, sender)
        caller = await registry.caller_of(message, sender)
        return Publisher(caller.tenant, writes=not caller.read_only)

    await service.serve(subjects.JOB_PAYLOAD, respond)
    await service.serve(f"{subjects.WORKER_PAYLOAD}.*", respond)


def _worker(subject: str, sender: str) -> Worker:
    """NATS lets only a worker's own login publish on its subject."""
    if not names.is_worker_id(sender):
        raise RefusedError(Code.INVALID_ID, f"a worker's id is {names.WORKER_ID_RULE}")
    if subject == subjects.worker_payload(None):
        return Worker(sender, shared=True)
    if subject != subjects.worker_payload(sender):
        raise RefusedError(Code.SENDER_MISMATCH, "this subject is another worker's")
    return Worker(sender)


def _operations(party: Party, items: Sequence[Pieces.Item]) -> list[Operation]:
    if not 0 < len(items) <= PIECE_ITEMS:
        raise RefusedError(Code.INVALID_REQUEST, f"send 1 to {PIECE_ITEMS} mesh.pieces")
    return [_operation(party, item) for item in items]


def _operation(party: Party, item: Pieces.Item) -> Operation:
    if not (name := payloads.key_of(item.pointer)):
        message = f"{names.quoted(item.pointer)} is not {payloads.pointer('<name>')}"
        raise RefusedError(Code.INVALID_POINTER, message)
    if item.discard:
        return Delete(name.encode())
    if not item.size:
        return Read(name.encode(), item.offset, PIECE_BYTES)
    if isinstance(party, Publisher):
        return Write(name.encode(), item.data, UPLOAD_MS, offset=item.offset, size=item.size)
    if name.startswith(payloads.RESULT):  # the nonce keeps a late write out of another attempt
        nonce = item.dispatch_id.rpartition(".")[2]
        name = f"{payloads.OUTPUT}{name.removeprefix(payloads.RESULT)}:{nonce}"
    return Write(name.encode(), item.data, offset=item.offset, size=item.size)


def _fill(reply: BusPacket, answers: list[Answer]) -> None:
    """With as many answers as fit in one packet. The last may have only a part of its bytes."""
    room = PIECE_BYTES
    for answer in answers:
        if room <= 0:
            return
        item = reply.mesh.pieces.items.add()
        if isinstance(answer, Found):
            item.size, item.data = answer.size, answer.data[:room]
            room -= len(answer.data)
        elif not isinstance(answer, bool):
            item.refusal.CopyFrom(packets.refusal_to_wire(answer or _MISSING))
            room -= item.ByteSize()
