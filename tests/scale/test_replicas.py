"""Three replicas of every service, added and removed while jobs run."""

import asyncio
from collections import Counter

import pytest
from redis.asyncio.retry import Retry
from redis.backoff import ConstantBackoff

from capward.mesh.runtime.settings import SERVICES
from tests.scale.load import STRICT, Load, answered, assert_log_verifies
from tests.support.actors import Scene, unique
from tests.support.cluster import SETTLE_SECONDS, Cluster

SLOTS = 2


class Fleet:
    """Workers that take all that they are sent, so only the mesh can keep them to their slots."""

    def __init__(self, scene):
        self.scene = scene
        self.workers = []
        self.peak = 0

    async def add_worker(self):
        worker_id, hello = unique("worker"), {"ready_topics": [self.scene.topic]}
        token = self.scene.credential(worker_id)
        worker = await self.scene.worker(worker_id, token, hello, max_parallel_jobs=SLOTS)
        # A replica of the payloads service that dies can take a second connection along.
        worker.store.set_retry(Retry(ConstantBackoff(0.1), 100))
        self.workers.append(worker)
        self.scene.stack.callback(asyncio.create_task(self._work(worker)).cancel)

    async def _work(self, worker):
        while True:
            job = await worker.take(10 * SETTLE_SECONDS)
            await asyncio.sleep(0.02)
            number = await worker.store.get(job.job_request.context_ptr.removeprefix("redis://"))
            self.peak = max(self.peak, len(worker.running))
            await worker.finish(job, output=2 * int(number))

    @property
    def runs(self):
        return Counter(job_id for worker in self.workers for job_id in worker.job_ids)


async def over_http(scene, load, topics):
    """Jobs and registry writes, each sent until a gateway has answered."""

    def post(path, body):
        return answered(lambda: scene.http.post(path, json=body)).json()

    while not load.ending:
        number = next(load.numbers)
        body = {"topic": scene.topic, "payload": number, "idempotency_key": str(number)}
        job = load.client.job((await asyncio.to_thread(post, "/jobs", body))["job_id"])
        await asyncio.to_thread(post, "/topics", {"name": f"job.t{number}", "pool": "any"})
        topics.add(f"job.t{number}")
        load.results[job.id] = number, await job.result(timeout=SETTLE_SECONDS)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("leave", ["stop", "kill"])
@pytest.mark.slow
async def test_no_outcome_is_lost_or_doubled_and_no_worker_is_over_its_slots(tmp_path, leave):
    with Cluster(tmp_path, nodes=1, env=STRICT) as mesh:
        async with Scene(mesh) as scene, Load(scene) as load:
            fleet = Fleet(scene)
            for _ in range(3):
                await fleet.add_worker()
            load.add(over_http(scene, load, topics := set()))
            await load.goes_on()
            for name in 2 * SERVICES:
                mesh.add(name, wait=False)
            await asyncio.to_thread(mesh.wait_healthy)
            await load.goes_on()
            assert {len(group) for group in mesh.services.values()} == {3}
            for name in 2 * SERVICES:  # the oldest first, so each lease changes hands
                leaving = mesh.services[name].pop(0)
                code = await asyncio.to_thread(getattr(leaving, leave))
                assert leave == "kill" or code == 0
                await load.goes_on(6)
            await load.goes_on()
            await load.assert_one_outcome_each()
            listed = answered(lambda: scene.http.get("/topics")).json()["items"]
            assert {each["name"] for each in listed} == topics | {scene.topic} != {scene.topic}
            assert fleet.peak == SLOTS
            if leave == "stop":
                assert fleet.runs == dict.fromkeys(load.results, 1)
        assert_log_verifies(mesh, tmp_path / "export")
        assert "unexpected error" not in mesh.logs()
