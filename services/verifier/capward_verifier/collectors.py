"""Node evidence. The credential, not the packet, says which node and source it is about."""

import msgspec
from nats.aio.msg import Msg

from capward.errors import Code, RefusedError
from capward.mesh.bus import call
from capward.mesh.intake import Arrival
from capward.mesh.limits import KIB
from capward.mesh.placement import EVIDENCE_BYTES, NodeEvidence, StoreEvidence
from capward.mesh.replica import Replica
from capward.mesh.service import Service
from capward.mesh.times import now_ms
from capward.wire.mesh_pb2 import Mesh
from capward_verifier import reading
from capward_verifier.proofs import Proofs


class Collectors:
    def __init__(self, service: Service, replica: Replica, proofs: Proofs) -> None:
        self._service = service
        self._replica = replica
        self._proofs = proofs

    async def on_report(self, message: Msg) -> Mesh:
        try:
            await self._service.bus.ask(StoreEvidence(await self._attested(message)))
        except RefusedError as error:
            self._service.refuse(error.code)
            raise
        return call(StoreEvidence.__name__, None)

    async def _attested(self, message: Msg) -> NodeEvidence:
        claim = reading.read(Arrival(message.subject, message.data, now_ms()))
        if len(body := claim.packet.mesh.call.body) > EVIDENCE_BYTES:
            limit = f"node evidence has up to {EVIDENCE_BYTES // KIB} KiB"
            raise RefusedError(Code.PACKET_TOO_LARGE, limit)
        authority = await self._replica.confirmed()
        credential = await self._proofs.attested(authority, claim, "report node evidence")
        node, source = credential.node, credential.evidence_source
        if not node or not source:
            raise RefusedError(
                Code.FORBIDDEN,
                f"credential {credential.worker_id} is no collector's. "
                "Issue one with `capward credential create --node NODE --evidence-source SOURCE`.",
            )
        try:
            said = msgspec.json.decode(body, type=NodeEvidence)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            cause = f"this is not node evidence: {str(error)[:200]}"
            raise RefusedError(Code.MALFORMED_PACKET, cause) from None
        if said.node not in ("", node) or said.source not in ("", source):
            raise RefusedError(
                Code.FORBIDDEN,
                f"{credential.worker_id} may report only on node {node}, as source {source}",
            )
        return msgspec.structs.replace(said, node=node, source=source)
