"""Child jobs. A worker may submit them only with its token, in every mode, on named topics."""

from nats.aio.msg import Msg

from capward.errors import Code, Refusal, RefusedError
from capward.mesh.api import receipts
from capward.mesh.api.validator import Receipt, Submission, SubmitJobs
from capward.mesh.base.times import now_ms
from capward.mesh.policy import eligibility
from capward.mesh.policy.records import WorkerCredential
from capward.mesh.protocol.names import quoted
from capward.mesh.runtime.service import Service
from capward.mesh.transport.intake import Arrival
from capward.wire.mesh_pb2 import Submissions
from capward_verifier import worker_packets
from capward_verifier.authenticator import Authenticator


async def submit(service: Service, authenticator: Authenticator, message: Msg) -> None:
    try:
        claim = worker_packets.read(Arrival(message.subject, message.data, now_ms()))
        items = receipts.items_of(claim.packet)
        credential = await authenticator.attested(claim, "submit child jobs")
    except RefusedError as error:
        service.refuse(error.code)
        raise
    refusals = [_refusal(credential, item) for item in items]
    service.refusals.update(refusal.code for refusal in refusals if refusal)
    allowed = [
        Submission(
            item.request.SerializeToString(),
            item.trace_id or claim.packet.trace_id,
            f"worker:{claim.sender}",
            payload=item.payload,
        )
        for item, refusal in zip(items, refusals, strict=True)
        if not refusal
    ]
    bus = service.bus
    judged = iter(await bus.ask(SubmitJobs(allowed)) if allowed else ())
    answers = [Receipt("", "", "DENIED", no) if no else next(judged) for no in refusals]
    await bus.nats.publish(message.reply, receipts.reply_to(claim.packet, bus.sender, answers))


def _refusal(credential: WorkerCredential, item: Submissions.Item) -> Refusal | None:
    topic = item.request.topic
    if not eligibility.allows(credential.submit_topics, topic):
        return Refusal(
            Code.TOPIC_NOT_ALLOWED,
            f"credential {credential.worker_id} may not submit on {quoted(topic)}. "
            "Allow it with `capward credential rotate --submit-topic`.",
        )
    if not item.payload:  # a pointer could name somebody else's payload
        return Refusal(Code.INVALID_POINTER, "a child job carries its payload in the request")
    return None
