"""Requests from programs on nodes. The credential, not the packet, says which node it is."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final, TypeVar

import msgspec
from nats.aio.msg import Msg

from capward.errors import Code, RefusedError
from capward.mesh.base.times import now_ms
from capward.mesh.base.units import KIB
from capward.mesh.edge import nodes
from capward.mesh.edge.placement import EVIDENCE_BYTES, NodeEvidence, StoreEvidence
from capward.mesh.policy.records import WorkerCredential
from capward.mesh.protocol import payloads, signing, subjects
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.mesh.transport.bus import call
from capward.mesh.transport.intake import Arrival
from capward.wire.mesh_pb2 import Mesh
from capward_verifier import worker_packets
from capward_verifier.authenticator import Authenticator

T = TypeVar("T")

BODY_BYTES: Final = EVIDENCE_BYTES  # the largest of the requests


def _wrong_credential(credential: WorkerCredential, holder: str, options: str) -> RefusedError:
    return RefusedError(
        Code.FORBIDDEN,
        f"credential {credential.worker_id} is not for {holder}. "
        f"Issue one with `capward credential create ID --node NODE {options}`.",
    )


def _linked_node(credential: WorkerCredential) -> str:
    if not credential.node or not credential.node_link:
        raise _wrong_credential(credential, "a link agent", "--link")
    return credential.node


class NodeRequests:
    def __init__(
        self, service: Service, registry: RegistryCopy, authenticator: Authenticator
    ) -> None:
        self._service = service
        self._bus = service.bus
        self._registry = registry
        self._authenticator = authenticator

    async def open(self) -> None:
        serve = self._service.serve
        await serve(subjects.NODE_EVIDENCE, partial(self._respond, NodeEvidence, self._collect))
        await serve(subjects.NODE_FETCH, partial(self._respond, nodes.Fetch, self._fetch))
        await serve(subjects.NODE_REPORT, partial(self._respond, nodes.NodeReport, self._report))

    async def _respond(
        self,
        kind: type[T],
        handle: Callable[[str, WorkerCredential, T], Awaitable[Any]],
        message: Msg,
    ) -> Mesh:
        try:
            claim = worker_packets.read(Arrival(message.subject, message.data, now_ms()))
            if len(body := claim.packet.mesh.call.body) > BODY_BYTES:
                raise RefusedError(Code.PACKET_TOO_LARGE, f"the limit is {BODY_BYTES // KIB} KiB")
            credential = await self._authenticator.attested(claim, "speak for a node")
            try:
                request = msgspec.json.decode(body, type=kind)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                cause = f"the request is not valid: {str(error)[:200]}"
                raise RefusedError(Code.MALFORMED_PACKET, cause) from None
            payloads.parse_json(body, "the request")  # refuses nesting too deep to read back
            return call(kind.__name__, await handle(claim.sender, credential, request))
        except RefusedError as error:
            self._service.refuse(error.code)
            raise

    async def _collect(
        self, sender: str, credential: WorkerCredential, request: NodeEvidence
    ) -> None:
        node, source = credential.node, credential.evidence_source
        if not node or not source:
            raise _wrong_credential(credential, "a collector", "--evidence-source SOURCE")
        if request.node not in ("", node) or request.source not in ("", source):
            message = f"{sender} may report only on node {node}, as source {source}"
            raise RefusedError(Code.FORBIDDEN, message)
        await self._bus.ask(
            StoreEvidence(msgspec.structs.replace(request, node=node, source=source))
        )

    async def _fetch(
        self, _: str, credential: WorkerCredential, request: nodes.Fetch
    ) -> bytes | None:
        node = _linked_node(credential)
        pushed = self._registry.authority.declarations.get(node)
        if pushed is None:
            return None
        if pushed.digest == request.have:
            return b""
        signed = await self._bus.ask(nodes.ReadDeclaration(node))
        return signing.sealed(request.key, msgspec.json.encode(signed))

    async def _report(
        self, sender: str, credential: WorkerCredential, request: nodes.NodeReport
    ) -> None:
        await self._bus.ask(nodes.NoteNodeReport(_linked_node(credential), sender, request))
