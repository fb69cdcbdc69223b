"""Tokens that overlap, expire and show their last use."""

import json

import pytest

from capward.mesh.base.times import now_ms, rfc3339
from tests.support.actors import unique
from tests.support.mesh import eventually


def listed(scene, name):
    found = scene.http.get("/workers/credentials").json()["items"]
    return next(each for each in found if each["worker_id"] == name)


@pytest.mark.slow
async def test_both_tokens_work_during_an_overlap_and_each_shows_its_last_use(scene, cli):
    scene.flags(worker_attestation="enforce")
    prefix = unique("fleet")
    name = f"{prefix}-*"
    old = await scene.worker(f"{prefix}-old", scene.credential(name))
    running = await scene.submit()
    job = await old.take()
    token = cli("credential", "rotate", name, "--overlap", "1h", "--json")["token"]
    seen = listed(scene, name)
    assert (bool(seen["previous_token"]["last_used_at"]), seen.get("last_used_at")) == (True, None)
    assert "last used 20" in cli("credential", "list")
    new, second = await scene.worker(f"{prefix}-new", token), await scene.submit()
    assert await new.work() == second
    await old.finish(job)
    assert [await scene.outcome(each) for each in (running, second)] == [("SUCCEEDED", "")] * 2
    assert listed(scene, name)["last_used_at"] > seen["created_at"]
    assert "argon2" not in json.dumps(listed(scene, name))

    last = cli("credential", "rotate", name, "--overlap", "1s", "--json")["token"]
    for worker in (old, new):
        await eventually(lambda worker=worker: scene.seen(worker.id, refused=True))
    scene.revoke(name)
    cli("credential", "rotate", name, "--overlap", "1h")
    revived = await scene.worker(f"{prefix}-revived", last, wait=False)
    await eventually(lambda: scene.seen(revived.id, refused=True))


@pytest.mark.slow
async def test_a_credential_expires_and_an_overlap_does_not_extend_it(scene, cli):
    scene.flags(worker_attestation="enforce")
    name = unique("worker")
    worker = await scene.worker(name, scene.credential(name, expires_at=rfc3339(now_ms() + 3000)))
    await eventually(lambda: scene.seen(name, refused=True).get("reason") == "token_expired")
    cli("credential", "rotate", name, "--overlap", "1h", "--expires", "30d")
    await eventually(lambda: scene.seen(name, refused=True).get("reason") == "token_invalid")
    worker.token = cli("credential", "rotate", name, "--json")["token"]
    await eventually(lambda: scene.seen(name))
    assert listed(scene, name)["expires_at"] > rfc3339(now_ms() + 29 * 86400 * 1000)
    assert "has passed" in cli("credential", "rotate", name, "--expires", "2020-01-01", code=1)


@pytest.mark.slow
def test_a_flood_keeps_honest_workers_live_and_strangers_out(cli):
    found = cli("bench", "--flood", 2, "--json")
    assert [each["honest_worker_stayed_live"] for each in found.values()] == [True, True]
    assert found["enforce"]["workers_in_snapshot"] == 2
    for each in found.values():
        assert each["records_in_first_half"] + each["records_in_second_half"] < 1100
