"""A job that is refused as `overloaded` leaves no payload behind."""

from types import SimpleNamespace

import pytest
from redis import Redis

from capward.errors import Code, Refusal, RefusedError, UnavailableError
from capward.mesh.api.validator import Receipt
from capward_gateway.routes.jobs import submit
from capward_gateway.submissions import JobBody


def test_only_the_admitted_jobs_keep_their_payloads(new_mesh):
    mesh = new_mesh(env={"CAPWARD_MAX_WAITING": 2})
    http, job = mesh.http, {"topic": "job.full", "payload": 1}
    http.post("/topics", json={"name": "job.full", "pool": "default"}).raise_for_status()
    first = http.post("/jobs", json=job).json()
    second, *refused = http.post("/jobs/batch", json={"jobs": [job] * 3}).json()["items"]
    refused.append(http.post("/jobs", json=job).json())
    assert [(each["status"], each["code"]) for each in refused] == [(429, "overloaded")] * 3
    with Redis.from_url(mesh.service_env("gateway")["CAPWARD_REDIS_URL"]) as store:
        kept = {key.decode() for key in store.scan_iter("ctx:*")}
    assert kept == {f"ctx:{each['job_id']}" for each in (first, second)}


class FakeRedis(dict):
    def pipeline(self, *, transaction):
        return self

    def set(self, key, value, ex):
        self[key] = value

    async def execute(self):
        pass

    async def unlink(self, *keys):
        for key in keys:
            del self[key]


class DownAfterWriting(FakeRedis):
    async def unlink(self, *keys):
        raise ConnectionError


async def submit_two(redis, answer, outages):
    async def ask(command):
        if isinstance(answer, Exception):
            raise answer
        return answer

    service = SimpleNamespace(
        settings=SimpleNamespace(retention_seconds=60),
        is_outage=lambda error: isinstance(error, ConnectionError),
        log_outage=outages.append,
    )
    gateway = SimpleNamespace(service=service, redis=redis)
    call = SimpleNamespace(gateway=gateway, actor="key:a", ask=ask)
    return await submit(call, [JobBody("job.a", b"1"), JobBody("job.a", b"2")])


@pytest.mark.parametrize(
    ("error", "kept"),
    [
        (RefusedError(Code.OVERLOADED, "full"), []),
        (RefusedError(Code.INTERNAL_ERROR, "it may be stored"), [b"1", b"2"]),
        (UnavailableError("it may be stored"), [b"1", b"2"]),
    ],
)
async def test_payloads_are_deleted_only_when_no_job_can_have_been_stored(error, kept):
    redis = FakeRedis()
    with pytest.raises(type(error)):
        await submit_two(redis, error, [])
    assert list(redis.values()) == kept


async def test_receipts_are_given_even_if_the_payloads_cannot_be_deleted():
    full = Receipt("b", "", "DENIED", Refusal(Code.OVERLOADED, "full"))
    receipts, outages = [Receipt("a", "", "PENDING"), full], []
    assert await submit_two(DownAfterWriting(), receipts, outages) == receipts
    assert len(outages) == 1
