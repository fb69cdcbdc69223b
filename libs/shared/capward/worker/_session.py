"""The worker's side of CAP's trust exchange: proving its key for a short-lived token."""

import asyncio
import os
import secrets
import time
from typing import Final

from nats.errors import Error as NatsError

from capward.errors import CapwardError, Code, RefusedError
from capward.mesh.base.times import now_ms
from capward.mesh.connect.connection import Connection
from capward.mesh.connect.enrolment import Trust
from capward.mesh.protocol import packets, signing, subjects
from capward.wire import cap_pb2
from capward.wire.packet_pb2 import BusPacket
from capward.worker._handlers import log
from capward.worker._presence import Presence

ANSWER_SECONDS: Final = 5.0
RETRY_SECONDS: Final = (0.25, 0.5, 1.0, 2.0, 5.0)  # the last one repeats


class Session:
    def __init__(self, trust: Trust, connection: Connection, presence: Presence) -> None:
        self._trust = trust
        self._connection = connection
        self._presence = presence
        self._renew_at = self._expires_at = 0.0  # monotonic

    def seal(self, packet: BusPacket) -> bytes:
        return signing.signed(packet, self._trust.key)

    def is_from_mesh(self, packet: BusPacket, data: bytes) -> bool:
        return packet.sender_id == self._trust.enrolment.scheduler_id and signing.is_signed_by(
            data, self._trust.mesh_keys.values()
        )

    async def keep(self) -> None:
        """Unlike an SDK worker, it never gives up, and starts anew if a renewal is refused."""
        while True:
            if self._presence.wants_session or time.monotonic() >= self._renew_at:
                await self.establish()
            await asyncio.sleep(RETRY_SECONDS[0])

    async def establish(self) -> None:
        tries, said = 0, ""
        renewing = time.monotonic() < self._expires_at and not self._presence.wants_session
        while True:
            try:
                return await self._exchange(renewing)
            except (CapwardError, NatsError) as error:
                renewing &= not isinstance(error, RefusedError)
                cause = (
                    str(error)
                    if isinstance(error, CapwardError)
                    else ("no answer. The mesh is down, or this id is revoked or has another key")
                )
            if cause != said:
                log.error("the mesh gives this worker no session: %s", said := cause)
            await asyncio.sleep(RETRY_SECONDS[min(tries, len(RETRY_SECONDS) - 1)])
            tries += 1

    async def _ask(self, subject: str, packet: BusPacket) -> BusPacket:
        data = (
            await self._connection.nats.request(subject, self.seal(packet), ANSWER_SECONDS)
        ).data
        if not self.is_from_mesh(answer := packets.parse(data), data):
            message = (
                "no pinned key signed its answer. `capward trust pin` fetches the current ones."
            )
            raise RefusedError(Code.SIGNATURE_INVALID, message)
        return answer

    async def _exchange(self, renewing: bool) -> None:
        presence, handshake = self._presence, self._presence.capabilities()
        packet = packets.envelope(handshake.component_id, secrets.token_hex(16))
        request = packet.worker_handshake_challenge_request
        request.request_id, request.trace_id = secrets.token_hex(16), packet.trace_id
        request.worker_id, request.proof_key_id = (
            packet.sender_id,
            self._trust.enrolment.proof_key_id,
        )
        request.proof_algorithm = cap_pb2.WORKER_HANDSHAKE_PROOF_ALGORITHM_ECDSA_P256_SHA256
        request.audience, request.client_nonce = signing.AUDIENCE, os.urandom(signing.NONCE_BYTES)
        request.protocol_version, request.sdk_version = (
            packets.PROTOCOL_VERSION,
            handshake.sdk_version,
        )
        request.purpose = (
            cap_pb2.WORKER_HANDSHAKE_PURPOSE_RENEW
            if renewing
            else cap_pb2.WORKER_HANDSHAKE_PURPOSE_ISSUE
        )
        challenge = (await self._ask(subjects.CHALLENGE, packet)).worker_handshake_challenge
        if challenge.client_nonce != request.client_nonce:
            raise RefusedError(Code.SIGNATURE_INVALID, "the challenge answers another request")
        packet = packets.envelope(packet.sender_id, packet.trace_id)
        packet.auth_token = presence.token if renewing else ""
        packet.worker_handshake_authenticate.challenge.CopyFrom(challenge)
        packet.worker_handshake_authenticate.capability_handshake.CopyFrom(handshake)
        answer = await self._ask(subjects.AUTHENTICATE, packet)
        result = answer.worker_handshake_result
        if result.challenge != challenge or not result.accepted:
            reason = cap_pb2.WorkerHandshakeRejectionReason.Name(result.rejection_reason)
            raise RefusedError(Code.TOKEN_INVALID, reason.rpartition("REASON_")[2].lower())
        life = (result.token_expires_at.ToMilliseconds() - now_ms()) / 1000
        self._renew_at, self._expires_at = time.monotonic() + life / 2, time.monotonic() + life
        presence.token, presence.wants_session = answer.auth_token, False
