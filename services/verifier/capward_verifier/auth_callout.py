"""A NATS identity for each worker: answering auth callout, and closing revoked connections.

A connection is named for its worker and the token that opened it. So any replica can list the
connections and close those whose token is no longer valid, without disturbing the others.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any, Final

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg

from capward.errors import Code, RefusedError
from capward.mesh.base.times import now_ms
from capward.mesh.policy import attestation
from capward.mesh.policy.attestation import Proof
from capward.mesh.policy.authority import WORKERS, Authority, Change
from capward.mesh.protocol import names, subjects
from capward.mesh.protocol.workers import Standing
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.mesh.transport.intake import Arrival
from capward.mesh.transport.nats_jwt import ACCOUNT, AUTH, KICK, LIST, Issuer, claims_in
from capward.wire.packet_pb2 import BusPacket
from capward_verifier.authenticator import Authenticator
from capward_verifier.settings import Settings
from capward_verifier.worker_packets import Claim

SCAN_SECONDS: Final = 20.0  # between looks at all connections, if no credential changes
PAUSE_SECONDS: Final = 1.0
GATHER_SECONDS: Final = 0.5  # for every server of a cluster to answer
PAGE_ITEMS: Final = 500
OPEN_REQUESTS: Final = 1024


def _fault(authority: Authority, worker_id: str, proof: Proof) -> str:
    """Why it is not attested, whatever the mode; or ""."""
    judgement = attestation.judge(authority, worker_id, proof, now_ms(), mode="enforce")
    return "" if judgement.standing is Standing.ATTESTED else judgement.reason


class AuthCallout:
    def __init__(
        self,
        service: Service[Settings],
        registry: RegistryCopy,
        authenticator: Authenticator,
        nats: Client,
    ) -> None:
        self._service = service
        self._registry = registry
        self._authenticator = authenticator
        self._nats = nats
        self._issuer = Issuer(service.settings.callout_key)
        self._due = asyncio.Event()
        self._open = 0

    async def start(self) -> None:
        await self._nats.subscribe(AUTH, self._service.name, self._on_request)
        self._registry.on_change(self._on_authority)
        self._service.repeat(self._close_revoked, PAUSE_SECONDS)

    def _on_authority(self, changes: list[Change] | None) -> None:
        if changes is None or any(change.section == WORKERS for change in changes):
            self._due.set()

    async def _on_request(self, message: Msg) -> None:
        if self._open < OPEN_REQUESTS:
            self._open += 1
            self._service.spawn(self._answer(message))

    async def _answer(self, message: Msg) -> None:
        """Without an answer, the server turns the client away."""
        try:
            request = claims_in(message.data)["nats"]
            verdict: dict[str, str]
            try:
                verdict = {"jwt": await self._admit(request)}
            except RefusedError as error:
                self._service.refuse(error.code)
                verdict = {"error": error.code}
            body = verdict | {"type": "authorization_response"}
            answer = self._issuer.jwt(request["user_nkey"], request["server_id"]["id"], body)
            await self._nats.publish(message.reply, answer.encode())
        except Exception as error:
            if not self._service.is_outage(error):
                self._service.report_bug()
        finally:
            self._open -= 1

    async def _admit(self, request: dict[str, Any]) -> str:
        worker_id, token = (request["connect_opts"].get(name, "") for name in ("user", "pass"))
        if not names.is_worker_id(worker_id) or not token:
            raise RefusedError(Code.UNAUTHENTICATED, "")
        authority = await self._registry.confirmed()
        claim = Claim(Arrival("", b"", now_ms()), BusPacket(), worker_id, ("", token))
        proof = await self._authenticator.wait_for_proof(authority, claim)
        credential = authority.credential_for(worker_id)
        if (fault := _fault(authority, worker_id, proof)) or credential is None:
            raise RefusedError(fault, "")
        own = [subjects.worker_jobs(worker_id), subjects.worker_control(worker_id)]
        # SDK Agents subscribe to their topics, where the mesh publishes nothing.
        heard = [*own, f"{subjects.worker_inbox(worker_id)}.>", "job.>"]
        limits = dict.fromkeys(("subs", "data", "payload"), -1)
        rights = {"pub": {"allow": subjects.FROM_WORKERS}, "sub": {"allow": heard}, "type": "user"}
        name = f"{worker_id} {proof.credential}"
        return self._issuer.jwt(request["user_nkey"], ACCOUNT, rights | limits, name)

    async def _close_revoked(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._due.wait(), SCAN_SECONDS)
        authority = await self._registry.current()
        self._due.clear()
        try:
            for server, connection in await self._connections():
                worker_id, named, token = connection.get("authorized_user", "").partition(" ")
                if named and _fault(authority, worker_id, Proof(token, offered=True)):
                    order = msgspec.json.encode({"cid": connection["cid"]})
                    await self._nats.request(KICK.replace("*", server), order, 2)
                    self._service.counts["disconnected"] += 1
        except Exception:
            self._due.set()
            raise

    async def _connections(self) -> list[tuple[str, dict[str, Any]]]:
        found, offset, more = [], 0, True
        while more:
            more, inbox = False, self._nats.new_inbox()
            answers = await self._nats.subscribe(inbox)
            try:
                query = {"acc": ACCOUNT, "auth": True, "offset": offset, "limit": PAGE_ITEMS}
                await self._nats.publish(LIST, msgspec.json.encode(query), inbox)
                until = time.monotonic() + GATHER_SECONDS
                with suppress(TimeoutError):
                    while (left := until - time.monotonic()) > 0:
                        page = msgspec.json.decode((await answers.next_msg(left)).data or b"{}")
                        listed = page.get("data", {}).get("connections") or ()
                        found += [(page["server"]["id"], each) for each in listed]
                        more |= len(listed) == PAGE_ITEMS
            finally:
                await answers.unsubscribe()
            offset += PAGE_ITEMS
        return found
