"""A job that is refused as `overloaded` leaves no payload behind."""

from redis import Redis


def test_only_the_admitted_jobs_keep_their_payloads(new_mesh):
    mesh = new_mesh(env={"CAPWARD_MAX_WAITING": 2})
    http, job = mesh.http, {"topic": "job.full", "payload": 1}
    http.post("/topics", json={"name": "job.full", "pool": "default"}).raise_for_status()
    first = http.post("/jobs", json=job).json()
    second, *refused = http.post("/jobs/batch", json={"jobs": [job] * 3}).json()["items"]
    refused.append(http.post("/jobs", json=job).json())
    assert [(each["status"], each["code"]) for each in refused] == [(429, "overloaded")] * 3
    with Redis.from_url(mesh.service_env("dispatcher")["CAPWARD_REDIS_URL"]) as store:
        kept = {key.decode().split(":")[1] for key in store.scan_iter("input:*")}
    assert kept == {each["job_id"] for each in (first, second)}
