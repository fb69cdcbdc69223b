"""The fleet as subscribers and Redis readers see it."""

import asyncio
import json

import pytest
from redis import Redis

from capward.mesh.connect.fleet import FleetFollower
from capward.mesh.protocol import subjects
from capward.wire.packet_pb2 import BusPacket
from tests.support.actors import packet, stays, unique
from tests.support.mesh import Mesh, eventually


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    settings = {"CAPWARD_LIVENESS_SECONDS": 1.5, "CAPWARD_FORGET_SECONDS": 3}
    settings |= {"CAPWARD_SNAPSHOT_SECONDS": 1, "CAPWARD_MAX_WORKERS": 300}
    with Mesh(tmp_path_factory.mktemp("mesh"), "--scale", "projector=2", env=settings) as running:
        yield running


async def follow(scene):
    follower = FleetFollower(await scene.connect("dashboard"), lambda _: None)
    await follower.open()
    await eventually(lambda: not follower.view.behind)
    return follower.view


async def test_the_redis_snapshot_has_the_specifications_fields(scene, mesh):
    hello = {"ready_topics": [scene.topic], "capabilities": {"OCR": True, "fax": False}}
    worker = await scene.worker(
        hello=hello, region="eu", cpu_load=12.5, capabilities=["gpu"], max_parallel_jobs=3
    )
    with Redis.from_url(mesh.service_env("projector")["CAPWARD_REDIS_URL"]) as redis:
        await eventually(lambda: worker.id.encode() in (redis.get("sys:workers:snapshot") or b""))
        document = json.loads(redis.get("sys:workers:snapshot"))
    (entry,) = (each for each in document["workers"] if each["worker_id"] == worker.id)
    wanted = {"pool": scene.pool, "region": "eu", "liveness": True, "ready": True, "cpu_load": 12.5}
    wanted |= {"ready_topics": [scene.topic], "active_jobs": 0, "max_parallel_jobs": 3}
    wanted |= {"memory_load": 0, "capabilities": {"ocr": True, "fax": False, "gpu": True}}
    assert {name: entry[name] for name in wanted} == wanted
    assert entry["last_handshake"] <= entry["last_heartbeat"] <= document["captured_at"]
    assert document["pools"][scene.pool] == {"workers": 1, "capacity": 3, "active_jobs": 0}
    assert document["topics"][scene.topic]["available"] is True


async def test_a_subscriber_sees_a_worker_come_fall_silent_and_go(scene):
    view, fulls = await follow(scene), await scene.bus.subscribe(subjects.SNAPSHOT)
    worker = await scene.worker()
    await eventually(lambda: worker.id in view.workers)
    assert view.workers[worker.id].topics == (scene.topic,)
    assert BusPacket.FromString((await fulls.next_msg(10)).data).mesh.fleet.full
    worker.silent = True
    await eventually(lambda: not view.workers[worker.id].liveness)
    await eventually(lambda: worker.id not in view.workers)


async def test_another_projector_takes_over(scene, mesh):
    view, worker = await follow(scene), await scene.worker()
    epoch = view.epoch
    await asyncio.to_thread(mesh.kill, "projector")
    await eventually(lambda: view.epoch != epoch)
    assert view.workers[worker.id].liveness
    await asyncio.to_thread(mesh.wait_healthy)


async def test_a_drained_stock_worker_finishes_its_job_and_gets_no_other(scene, mesh):
    worker = await scene.worker(max_parallel_jobs=5)
    first = await scene.submit()
    job = await worker.take()
    assert (await asyncio.to_thread(mesh.cli, "worker", "drain", worker.id)).returncode == 0
    second = await scene.stored()
    await worker.finish(job)
    assert await scene.outcome(first) == ("SUCCEEDED", "")
    await stays(lambda: worker.job_ids == [first], 0.3)
    assert "draining" in scene.job(second)["waiting"]["message"]
    assert (await asyncio.to_thread(mesh.cli, "worker", "resume", worker.id)).returncode == 0
    assert await worker.work() == second


async def test_a_large_fleet_comes_in_pages_and_strangers_are_capped(scene):
    bus, names = await scene.connect("worker"), [unique("big") for _ in range(320)]
    known = unique("known")
    token = scene.credential(known)

    async def beat():
        while True:
            for name in names:
                said = {"worker_id": name, "labels": {"note": "x" * 5000}}
                await bus.publish("sys.heartbeat", packet(name, heartbeat=said))
            await asyncio.sleep(0.7)

    scene.stack.callback(asyncio.create_task(beat()).cancel)
    await eventually(lambda: scene.refusals("too_many_workers"))
    await scene.worker(known, token)
    view = await follow(scene)
    await eventually(lambda: known in view.workers)
    assert 250 < len(view.workers.keys() & names) <= 300
