"""One broker identity for each worker, with the shared login turned off."""

import asyncio
import json

import nats
import pytest

from capward.mesh.protocol import subjects
from capward.worker import Worker
from tests.support.actors import packet, stays, unique
from tests.support.mesh import Mesh, eventually


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    with Mesh(folder, "--no-shared-worker-login") as running:
        yield running


async def log_in(scene, name, token, errors=None):
    async def note(error):
        if errors is not None:
            errors.append(str(error))

    bus = await nats.connect(
        scene.logins.nats["worker"],
        user=name,
        password=token,
        allow_reconnect=False,
        error_cb=note,
    )
    scene.stack.push_async_callback(bus.close)
    return bus


@pytest.mark.parametrize("who", ["wrong token", "unknown", "revoked", "shared", "nobody", "wild"])
async def test_only_a_credentials_own_token_logs_in_in_any_mode(scene, mesh, who):
    name = unique("worker")
    token = scene.credential(f"{name}*")
    if who == "revoked":
        scene.revoke(name)
    shared = json.loads((mesh.directory / "state.json").read_text())["nats"]["worker"]
    name, token = {
        "wrong token": (name, "0" * 64),
        "unknown": ("stranger", token),
        "shared": ("worker", shared),
        "nobody": (None, None),
        "wild": (f"{name}.>", token),
    }.get(who, (name, token))
    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        await log_in(scene, name, token)


async def test_a_worker_hears_only_its_own_subjects(scene):
    errors, name = [], unique("worker")
    bus = await log_in(scene, name, scene.credential(name), errors)

    async def may(verb, subject):
        errors.clear()
        await getattr(bus, verb)(subject)
        for _ in range(2):
            await bus.flush()
        await asyncio.sleep(0)
        return not errors

    own = [f"worker.{name}.jobs", f"worker.{name}.control", f"{subjects.worker_inbox(name)}.x"]
    others = ["worker.other.jobs", "worker.>", f"worker.{name}.x.jobs", "_INBOX.>", "sys.>", ">"]
    others += [f"{subjects.worker_inbox('other')}.>", "_INBOX_MESH.>", "$SYS.REQ.USER.AUTH"]
    assert [each for each in own + others if await may("subscribe", each)] == own
    sent = [
        subjects.HEARTBEAT,
        *map(subjects.worker_payload, (name, "other", None)),
        own[0],
        "job.a",
        subjects.SUBMIT,
        "$JS.API.INFO",
        "$SYS.REQ.USER.AUTH",
    ]
    assert [each for each in sent if await may("publish", each)] == sent[:2]


async def test_a_workers_payload_request_is_answered_only_to_itself(scene):
    names = [unique("worker") for _ in range(2)]
    buses = [await log_in(scene, name, scene.credential(name)) for name in names]
    inboxes = [f"{subjects.worker_inbox(name)}.x" for name in names]
    own, other = [await bus.subscribe(inbox) for bus, inbox in zip(buses, inboxes, strict=True)]
    await buses[1].flush()
    before = scene.refusals("invalid_request")
    elsewhere = (subjects.worker_private_jobs(names[1]), f"{subjects.inbox_prefix('gateway')}.x")
    for reply in (inboxes[1], *elsewhere, inboxes[0]):
        await buses[0].publish(subjects.worker_payload(names[0]), b"junk", reply)
    await own.next_msg(15)
    assert (scene.refusals("invalid_request"), other.pending_msgs) == (before + 3, 0)


@pytest.mark.parametrize("how", ["revoked", "rotated"])
async def test_a_connection_ends_with_its_token_and_others_stay(scene, how):
    names = [unique("worker") for _ in range(2)]
    ended, stays_on = [await log_in(scene, name, scene.credential(name)) for name in names]
    (scene.revoke if how == "revoked" else scene.credential)(names[0])
    await eventually(lambda: not ended.is_connected, 60)
    await stays(lambda: stays_on.is_connected, 0.3)


async def test_a_new_worker_logs_in_as_itself(scene, cli, tmp_path, monkeypatch):
    for name in ("NATS_URL", "REDIS_URL"):
        monkeypatch.delenv(name, raising=False)
    scene.flags(worker_attestation="enforce")
    topic = cli("worker", "new", unique("own"), "--out", tmp_path, "--json")["topic"]
    worker = Worker(env_file=tmp_path / ".env")
    worker.job(topic)(lambda payload: payload)
    scene.stack.callback(asyncio.create_task(worker.serve()).cancel)
    assert await scene.output(await scene.submit({"n": 1}, topic=topic)) == {"n": 1}


async def test_a_token_sent_to_a_private_inbox_needs_no_signature(scene, enrol, start):
    scene.flags(worker_attestation="enforce", worker_readiness_required=True)
    name, env_file = enrol()
    agent = await start("stock", env_file, private_key=None)
    assert await scene.output(await scene.submit()) == {"by": "stock"}
    other = unique("other")
    bus, before = (
        await log_in(scene, other, scene.credential(other)),
        scene.refusals("token_invalid"),
    )
    beat = {"worker_id": other, "pool": scene.pool}
    await bus.publish(
        "sys.heartbeat", packet(other, auth_token=agent.session_token, heartbeat=beat)
    )
    await eventually(lambda: scene.refusals("token_invalid") > before)
    assert scene.seen(name)["standing"] == "attested"
