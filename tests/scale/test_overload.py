"""Work that the mesh cannot hold is refused, on every way in, and may be sent again."""

import asyncio
import signal
from collections import Counter

import pytest

from capward.client import Client
from capward.errors import RefusedError
from tests.support.actors import unique
from tests.support.mesh import Mesh, eventually

WAITING, INTAKE = 6, 4


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    limits = {"CAPWARD_MAX_WAITING": WAITING, "CAPWARD_MAX_INTAKE": INTAKE}
    with Mesh(tmp_path_factory.mktemp("mesh"), env=limits) as running:
        yield running


@pytest.fixture
async def client(scene):
    async with Client(scene.logins.nats["publisher"], scene.logins.redis["publisher"]) as opened:
        yield opened


def post(scene):
    return scene.http.post("/jobs", json={"topic": scene.topic, "payload": 1})


def waiting_in_stream(scene):
    lines = scene.http.get("/metrics").text.splitlines()
    wanted = (line for line in lines if "intake_messages{" in line and "submissions" in line)
    return sum(float(line.split()[-1]) for line in wanted)


async def work_off(scene, count):
    worker = await scene.worker()
    for _ in range(count):
        await scene.outcome(await worker.work())


async def test_past_the_limit_of_waiting_jobs_the_same_id_may_come_again(scene, client):
    answers = await client.submit_many(
        scene.topic, range(WAITING + 2), job_id=(name := unique("j"))
    )
    assert [getattr(each, "code", "") for each in answers] == [""] * WAITING + ["overloaded"] * 2
    refused = post(scene)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert refused.json()["error_code"] == "overloaded"
    await work_off(scene, WAITING)
    again = await client.submit(scene.topic, WAITING, job_id=f"{name}-{WAITING}")
    assert (await again.cancel()).state == "CANCELLED"


async def test_a_validator_that_cannot_keep_up_refuses_requests_at_once(scene, client, mesh):
    before = scene.refusals("overloaded")
    mesh.kill("dispatcher", signal.SIGSTOP)
    try:
        posts = [asyncio.create_task(asyncio.to_thread(post, scene)) for _ in range(INTAKE + 1)]
        refused = await next(asyncio.as_completed(posts))
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        with pytest.raises(RefusedError, match="waiting to be judged") as on_the_bus:
            await client.submit(scene.topic, 1)
        assert on_the_bus.value.code == "overloaded"
    finally:
        mesh.kill("dispatcher", signal.SIGCONT)
    assert sum(answer.is_success for answer in await asyncio.gather(*posts)) == INTAKE
    assert scene.refusals("overloaded") >= before + 2
    await work_off(scene, INTAKE)


async def test_a_crowded_intake_is_emptied_by_refusing_and_every_job_gets_an_answer(scene, mesh):
    mesh.kill("validator", signal.SIGSTOP)
    try:
        await asyncio.sleep(1.2)  # until its open pull has run out, so that all wait in the stream
        ids = [await scene.submit() for _ in range(20)]
        await scene.bus.flush()
        await eventually(lambda: waiting_in_stream(scene) == len(ids))
    finally:
        mesh.kill("validator", signal.SIGCONT)
    await work_off(scene, INTAKE + 1)
    outcomes = Counter([await scene.outcome(job_id) for job_id in ids])
    assert outcomes == {("SUCCEEDED", ""): INTAKE + 1, ("DENIED", "overloaded"): 19 - INTAKE}
