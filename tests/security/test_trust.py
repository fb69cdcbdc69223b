"""CAP's trust exchange, on a shared broker login, with the SDK as the judge."""

import asyncio
import logging
import os
import uuid
from datetime import UTC, datetime, timedelta

import nats
import pytest
from cap import worker_trust as trust
from cap.pb.cordum.agent.v1 import handshake_pb2
from cap.pb.cordum.agent.v1.buspacket_pb2 import BusPacket
from cap.trust_signing import sign_trust_packet
from cap.worker_trust_build import build_authenticate, build_challenge_request
from cap.worker_trust_verify import verify_challenge
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from capward import sdk
from capward.mesh.protocol import signing, subjects
from tests.support.actors import packet, stays, unique
from tests.support.mesh import Mesh, eventually

ISSUE, RENEW = 1, 2


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("mesh"), "--scale", "verifier=2") as running:
        yield running


@pytest.fixture(autouse=True)
def strict(scene, monkeypatch, enrol):
    scene.flags(worker_attestation="enforce", worker_readiness_required=True)
    monkeypatch.setenv("NATS_URL", scene.logins.nats["worker"])  # the shared login, on any server


class Caller:
    """The worker's side of the exchange, step by step."""

    def __init__(self, bus, env_file, topics):
        self.bus, self.config = bus, sdk.trust_options(env_file)["worker_trust"]
        self.id, self.key = self.config.worker_id, self.config.proof_private_key
        self.hello = handshake_pb2.Handshake(
            component_id=self.id, role=3, supported_versions=[1], ready_topics=topics
        )
        self.hello.sdk_version = self.config.sdk_version

    def request(self, purpose=ISSUE, age=0):
        made = datetime.now(UTC) - timedelta(seconds=age)
        ids = uuid.uuid4().hex, uuid.uuid4().hex
        options = trust.WorkerHandshakeRequestOptions(*ids, purpose, os.urandom(32), made)
        return build_challenge_request(self.config, options)

    async def ask(self, subject, sent, seconds=10):
        data = sent.SerializeToString(deterministic=True)
        return BusPacket.FromString((await self.bus.request(subject, data, seconds)).data)

    async def answer(self, token=""):
        request = self.request(RENEW if token else ISSUE)
        challenge = await self.ask(subjects.CHALLENGE, request)
        verified = verify_challenge(self.config, request, challenge, datetime.now(UTC))
        return build_authenticate(self.config, verified, self.hello, token, datetime.now(UTC))

    async def session(self, token=""):
        return (await self.ask(subjects.AUTHENTICATE, await self.answer(token))).auth_token

    async def send(self, subject, token, key, **fields):
        sent = BusPacket.FromString(packet(self.id, auth_token=token, **fields))
        if key:
            sent.signature = key.sign(sent.SerializeToString(), ec.ECDSA(hashes.SHA256()))
        await self.bus.publish(subject, sent.SerializeToString())


@pytest.fixture
async def caller(scene, enrol):
    return Caller(await scene.connect("worker"), enrol()[1], [scene.topic])


async def counts(scene, caller, token, key):
    """Whether a heartbeat with this token and signature is taken for the worker's."""
    mark = unique("mark")
    beat = {"worker_id": caller.id, "pool": scene.pool, "region": mark}
    await caller.send(subjects.HEARTBEAT, token, key, heartbeat=beat)

    def seen():
        found = (scene.seen(caller.id, refused) for refused in (False, True))
        return [each["standing"] for each in found if each.get("region") == mark]

    return await eventually(seen) == ["attested"]


@pytest.mark.parametrize("kind", ["stock", "ours"])
@pytest.mark.slow
async def test_an_enrolled_worker_works_through_restarts_and_a_rotation_of_the_meshs_key(
    scene, mesh, cli, enrol, start, kind
):
    async def works():
        job_id = await scene.submit(labels={"job.a": "1", "job.a.x": "2", "b": "3"})
        assert await scene.output(job_id) == {"by": kind}

    name, env_file = enrol()
    assert (env_file.parent / "worker.key").stat().st_mode & 0o777 == 0o600
    await start(kind, env_file)
    await works()
    assert scene.seen(name)["standing"] == "attested"
    await asyncio.to_thread(mesh.kill, "verifier")
    await asyncio.to_thread(mesh.wait_healthy)
    before = scene.http.get("/trust").json()
    after = cli("trust", "rotate", "--json")
    assert {after["current"]} == before["keys"].keys() & after["keys"].keys() != {before["current"]}
    await works()
    scene.revoke(name)
    await eventually(lambda: scene.seen(name, refused=True))
    shown = mesh.logs() + str(scene.evidence()) + scene.http.get("/config?scope_id=trust").text
    assert "PRIVATE KEY" not in shown
    assert "cws1." not in shown


async def test_a_worker_with_outdated_pins_says_so_until_it_is_pinned_again(
    scene, cli, enrol, start, caplog
):
    _, env_file = enrol()
    cli("trust", "rotate"), cli("trust", "rotate")
    await start("ours", env_file)
    await eventually(lambda: "capward trust pin" in caplog.text)
    cli("trust", "pin", env_file.parent)
    await start("stock", env_file)
    assert await scene.output(await scene.submit()) == {"by": "stock"}


async def test_an_issued_token_counts_only_with_the_enrolled_keys_signature(scene, caller):
    token = await caller.session()
    for _ in range(4):  # on both replicas, most likely
        assert await counts(scene, caller, token, caller.key)
    assert not await counts(scene, caller, token, None)
    assert not await counts(scene, caller, token, signing.new_key())


async def test_a_signature_beside_the_long_lived_token_is_checked_too(scene, caller):
    token = scene.credential(caller.id)  # a rotation, which keeps the key
    assert await counts(scene, caller, token, caller.key)
    assert not await counts(scene, caller, token, signing.new_key())


async def test_replays_are_refused(scene, caller):
    request = caller.request()
    await caller.ask(subjects.CHALLENGE, request)
    before = scene.refusals("replayed")
    with pytest.raises(nats.errors.TimeoutError):
        await caller.ask(subjects.CHALLENGE, request, 0.5)
    answer = await caller.answer()
    first, second = [await caller.ask(subjects.AUTHENTICATE, answer) for _ in range(2)]
    assert (first.worker_handshake_result.accepted, second.auth_token) == (True, "")
    assert second.worker_handshake_result.rejection_reason == 3  # REPLAY_DETECTED
    assert scene.refusals("replayed") == before + 2


@pytest.mark.parametrize("fault", ["other key", "old", "revoked", "other audience"])
async def test_a_request_that_is_not_the_workers_gets_no_answer(scene, caller, fault):
    request = caller.request(age=120 if fault == "old" else 0)
    if fault == "revoked":
        scene.revoke(caller.id)
    elif fault != "old":
        request.worker_handshake_challenge_request.audience += "x" * (fault == "other audience")
        sign_trust_packet(request, signing.new_key() if fault == "other key" else caller.key)
    with pytest.raises(nats.errors.TimeoutError):
        await caller.ask(subjects.CHALLENGE, request, 0.5)


async def test_a_changed_challenge_is_refused(caller):
    answer = await caller.answer()
    answer.worker_handshake_authenticate.challenge.tenant_id = "another"
    sign_trust_packet(answer, caller.key)
    assert not (await caller.ask(subjects.AUTHENTICATE, answer)).worker_handshake_result.accepted


async def test_a_renewal_retires_the_old_token_and_a_revocation_ends_all(scene, caller):
    old = await caller.session()
    new = await caller.session(old)
    assert await counts(scene, caller, new, caller.key)

    async def retired():
        return not await counts(scene, caller, old, caller.key)

    await eventually(retired)
    assert await caller.session(old) == ""
    scene.revoke(caller.id)
    pem = signing.public_pem(caller.key.public_key())
    scene.credential(caller.id, proof_public_key=pem)
    assert not await counts(scene, caller, new, caller.key)


async def test_a_broadcast_cannot_widen_the_topics_of_the_exchange(scene, enrol):
    other = scene.put_topic(name=f"{scene.topic}.other")
    _, env_file = enrol(None, "--topic", other)
    caller = Caller(await scene.connect("worker"), env_file, [scene.topic, "job.not.allowed"])
    token = await caller.session()
    caller.hello.ready_topics.append(other)
    await caller.send(subjects.HANDSHAKE, token, caller.key, handshake=caller.hello)
    assert await counts(scene, caller, token, caller.key)
    await stays(lambda: scene.seen(caller.id)["ready_topics"] == [scene.topic], 0.3)


@pytest.mark.slow
async def test_our_worker_renews_its_session_as_it_works(new_mesh, tmp_path, monkeypatch, caplog):
    from capward.worker import Worker

    caplog.set_level(logging.WARNING, "capward.worker")
    mesh = new_mesh("--enforce", env={"CAPWARD_SESSION_SECONDS": 2})
    monkeypatch.delenv("NATS_URL")
    mesh.cli("topic", "add", "job.renew")
    assert (
        mesh.cli("worker", "enrol", "r-*", "--topic", "job.renew", "--out", tmp_path).returncode
        == 0
    )
    worker = Worker(env_file=tmp_path / ".env", heartbeat_seconds=0.2)
    worker.job("job.renew")(lambda payload: payload)
    serving = asyncio.create_task(worker.serve())

    def sessions():
        return (
            mesh.http.get("/status").json()["services"]["verifier"][0]["counts"].get("sessions", 0)
        )

    await eventually(lambda: sessions() >= 4)
    done = await asyncio.to_thread(mesh.cli, "job", "submit", "job.renew", "7", "--timeout", 20)
    worker.stop()
    await serving
    assert (done.stdout, caplog.text) == ("7\n", "")


@pytest.mark.parametrize(
    "key", ["not a key", signing.private_pem(signing.new_key())], ids=["text", "private"]
)
def test_only_a_p256_public_key_is_enrolled(scene, key):
    body = {"worker_id": unique("worker"), "proof_public_key": key}
    error = scene.http.post("/workers/credentials", json=body).json()["error"]
    assert "P-256 public key" in error
    assert key not in error
