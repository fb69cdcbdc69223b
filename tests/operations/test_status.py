"""What replicas tell about themselves."""

from capward.mesh.readings import Outcomes


def test_a_duration_on_a_bound_falls_in_that_bucket():
    outcomes = Outcomes()
    for ms in (-3, 2, 3, 3_600_000, 3_600_001):
        outcomes.note("SUCCEEDED", ms)
    seconds = outcomes.seconds()
    assert (seconds.counts[:2], seconds.counts[-2:]) == ([2, 1], [1, 1])
    assert len(seconds.counts) == len(seconds.bounds) + 1
    assert seconds.sum == 7200.006


async def test_status_shows_how_long_jobs_took(scene):
    worker = await scene.worker()
    job = await scene.submit()
    await worker.work()
    await scene.outcome(job)
    (dispatcher,) = scene.http.get("/status").json()["services"]["dispatcher"]
    assert dispatcher["outcomes"] == {"SUCCEEDED": 1}
    assert sum(dispatcher["job_seconds"]["counts"]) == 1
    assert 0 < dispatcher["job_seconds"]["sum"] < 30
