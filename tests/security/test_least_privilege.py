"""The ways around the boundary, tried with the logins that a running `capward up` hands out.

These are the ones that `capward doctor` does not try; test_doctor.py has the others. tests/deploy
has the full tables of who may do what.
"""

import json
from contextlib import suppress

import pytest
from nats.aio.msg import Msg
from redis.exceptions import ResponseError

from capward.client._tracker import Tracker
from capward.mesh.protocol import packets, subjects
from capward.wire import cap_pb2
from capward.wire.packet_pb2 import BusPacket
from capward_cli.local.folder import ROLES
from tests.support.actors import packet, unique
from tests.support.mesh import eventually


async def hear(bus, *names):
    heard = []

    async def note(message):
        heard.append(message)

    for name in names:
        await bus.subscribe(name, cb=note)
    await settle(bus)
    return heard


async def settle(bus):
    for _ in range(2):  # a flush can overtake what is still buffered
        await bus.flush()


async def test_no_role_hears_a_token_while_one_is_issued_and_used(scene):
    scene.flags(worker_attestation="enforce")
    everywhere = [">", "sys.>", "capward.>", "_INBOX.>", "_INBOX_MESH.>", "_R_.>", "worker.>"]
    everywhere += [name for name in vars(subjects).values() if str(name)[:4] in ("sys.", "capw")]
    buses = [await scene.connect(role) for role in ROLES]
    heard = [await hear(bus, "job.>", *everywhere) for bus in buses]
    worker_id = unique("worker")
    token = scene.credential(worker_id)
    worker = await scene.worker(worker_id, token, hello={})
    job_id = await scene.submit()
    job = await worker.take()
    await worker.send(subjects.PROGRESS, job.trace_id, job_progress={"job_id": job_id})
    await worker.finish(job)
    assert await scene.outcome(job_id) == ("SUCCEEDED", "")
    for bus, messages in zip(buses, heard, strict=True):
        await settle(bus)
        assert any(job_id.encode() in message.data for message in messages)
        assert [each.subject for each in messages if token.encode() in each.data] == []


async def test_a_payload_cannot_be_changed_once_it_is_validated(scene):
    job_id = await scene.stored({"amount": 1})
    await scene.store.set(f"ctx:{job_id}", '{"amount": 1000}')
    worker = await scene.worker()
    sealed = (await worker.take()).job_request.context_ptr.removeprefix("redis://")
    with suppress(ResponseError):  # at most an upload of its own under that name
        await scene.store.set(sealed, '{"amount": 1000}')
    with pytest.raises(ResponseError):
        await worker.store.set(sealed, '{"amount": 1000}')
    assert json.loads(await worker.store.get(sealed)) == {"amount": 1}


async def test_an_attested_worker_cannot_finish_or_cancel_anothers_job(scene):
    scene.flags(worker_attestation="enforce")
    owner_id, other_id = unique("owner"), unique("other")
    owner = await scene.worker(owner_id, scene.credential(owner_id))
    job_id = await scene.submit()
    job = await owner.take()
    other = await scene.worker(other_id, scene.credential(other_id))

    def refusals():
        return sum(scene.http.get("/status").json()["refusals"].values())

    before, cancel = refusals(), {"job_id": job_id, "requested_by": owner_id}
    for name in (other_id, owner_id):  # as itself, then as the owner, with its own token
        envelope = {"sender_id": name}
        await other.finish(job, "FAILED", envelope=envelope, worker_id=name)
        for subject in (subjects.CANCEL, subjects.PUBLISHER_CANCEL, subjects.JOB_WITHDRAW):
            await other.send(subject, job.trace_id, job_cancel=cancel, **envelope)
    await eventually(lambda: refusals() >= before + 4)
    assert scene.job(job_id)["state"] == "DISPATCHED"
    await owner.finish(job)
    assert await scene.output(job_id) == {"by": owner_id}


@pytest.mark.parametrize("target", [subjects.RESULT, subjects.OUTCOME, subjects.OUTCOMES])
async def test_a_receipt_cannot_pass_for_the_outcome_of_anothers_job(scene, target):
    job_id = await scene.stored()
    heard = await hear(await scene.connect("publisher"), target)
    request = {"job_id": job_id, "topic": "job.other", "context_ptr": f"redis://ctx:{job_id}"}
    await scene.bus.publish(subjects.SUBMIT_REQUEST, packet("other", job_request=request), target)
    reply = BusPacket.FromString((await eventually(heard.copy))[0].data)
    assert (reply.job_result.job_id, reply.job_result.error_code) == ("", "duplicate_job_id")
    assert reply.mesh.receipts.items[0].job_id == job_id
    assert not reply.mesh.HasField("outcome")


async def test_the_client_takes_only_an_outcome_for_one():
    def said(status, **mesh):
        result = {"job_id": "mine", "status": status, "error_code": "the_code"}
        return BusPacket(job_result=result, mesh=mesh | {"tenant": "ours"}).SerializeToString()

    def bundled(data):
        return packets.bundle("mesh", [data]).SerializeToString()

    tracker = Tracker(None, None, lambda: packets.envelope("client", "trace"), 1)
    job = tracker.follow("mine", "ours")
    for junk in (
        b"\xff",
        b"",
        said(cap_pb2.JOB_STATUS_DENIED),
        said(cap_pb2.JOB_STATUS_SUCCEEDED, receipts={}),
        said(cap_pb2.JOB_STATUS_FAILED, outcome={}),
        bundled(b"\xff"),
        bundled(said(cap_pb2.JOB_STATUS_PENDING, outcome={})),
        bundled(said(99, outcome={})),
    ):
        await tracker._on_outcomes(Msg(None, data=junk))
        assert tracker._handles("mine") == [job]
    await tracker._on_outcomes(Msg(None, data=bundled(said(cap_pb2.JOB_STATUS_FAILED, outcome={}))))
    assert tracker._handles("mine") == []
