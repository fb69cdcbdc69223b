"""What each login reaches on the payload port."""

import json
import signal

import pytest
import redis

from capward.mesh.api.verifier import OWN_LOGIN
from capward.mesh.protocol.payloads import upload_key
from tests.payloads.peers import CLOSED, Peer
from tests.support.actors import unique
from tests.support.mesh import eventually


@pytest.fixture
def store(mesh):
    """The real Redis, as the payloads service sees it."""
    with redis.Redis.from_url(mesh.service_env("payloads")["CAPWARD_REDIS_URL"]) as client:
        yield client


def log_in(scene, *login):
    return scene.stack.enter_context(Peer(scene.logins.redis["worker"], *login))


def refusal_of(scene, *login):
    return log_in(scene, None).ask("AUTH", *login)


class Tenant:
    def __init__(self, scene, **quotas):
        self.scene, self.name = scene, unique("tenant [*] ")
        scene.post("/tenants", {"name": self.name, "quotas": quotas})
        self.key = self.new_key("publisher")
        self.peer = log_in(scene, self.key["name"], self.key["key"])

    def new_key(self, role):
        return self.scene.post("/keys", {"name": unique("key"), "role": role, "tenant": self.name})

    def log_in(self, role):
        key = self.new_key(role)
        return log_in(self.scene, key["name"], key["key"])

    async def submit(self, worker, job_id=None):
        """The dispatch, and the name of its input."""
        await self.scene.submit({"of": self.name}, job_id, tenant_id=self.name)
        job = await worker.take()
        return job, job.job_request.context_ptr.removeprefix("redis://")


async def own_worker(scene, **beat):
    worker_id = unique("worker")
    token = scene.credential(worker_id)
    worker = await scene.worker(worker_id, token, **beat)
    worker.peer = log_in(scene, worker_id, token)
    return worker


async def report(worker, job):
    job_id = job.job_request.job_id
    result = {"job_id": job_id, "worker_id": worker.id, "status": "JOB_STATUS_SUCCEEDED"}
    result["result_ptr"] = f"redis://res:{job_id}"
    await worker.send("sys.job.result", job.trace_id, job_result=result)


async def test_tenants_with_the_same_names_see_only_their_own(scene):
    first, second = Tenant(scene), Tenant(scene)
    for name in (b"ctx:1", b"ctx/1", b"cfg:x", b"res:1", b"\xff", f"{first.name}\tctx:1"):
        assert first.peer.ask("SET", name, "first") == b"OK"
        assert [second.peer.ask(verb, name) for verb in ("GET", "EXISTS", "DEL")] == [None, 0, 0]
        assert await scene.store.get(name) is None
        assert second.peer.ask("SET", name, "second") == b"OK"
        assert first.peer.ask("GET", name) == b"first"


async def test_a_jobs_input_and_result_are_its_tenants_and_cannot_be_changed(scene):
    owner, other, worker = Tenant(scene), Tenant(scene), await own_worker(scene)
    job, given = await owner.submit(worker)
    result = f"res:{job.job_request.job_id}"
    payload = worker.peer.ask("GET", given)
    assert json.loads(payload) == {"of": owner.name}
    assert worker.peer.ask("SET", result, '"done"') == b"OK"
    assert owner.peer.ask("GET", result) is None  # not yet accepted
    await report(worker, job)
    assert await scene.outcome(job.job_request.job_id) == ("SUCCEEDED", "")
    output = scene.outcomes[job.job_request.job_id][0].job_result.result_ptr[len("redis://") :]
    assert other.peer.ask("MGET", given, output, result) == [None] * 3
    owner.peer.ask("MSET", given, "changed", output, "changed")
    viewer, inputs_only = owner.log_in("viewer"), owner.log_in("worker")
    for reader in (owner.peer, viewer):
        assert reader.ask("MGET", given, output, result) == [payload, b'"done"', b'"done"']
    assert "may only read" in viewer.ask("DEL", given)
    assert inputs_only.ask("GET", given) == payload
    assert "only jobs' inputs" in inputs_only.ask("GET", output)


async def test_a_worker_reaches_only_its_open_attempts(scene):
    tenant, holder = Tenant(scene), await own_worker(scene)
    job, given = await tenant.submit(holder)
    job_id = job.job_request.job_id
    for stranger in ((await own_worker(scene)).peer, log_in(scene)):
        assert "not the input of an attempt" in stranger.ask("GET", given)
        assert "no open attempt" in stranger.ask("SET", f"res:{job_id}", "1")
    assert holder.peer.ask("GET", f"ctx:{job_id}").startswith("NOPERM")
    for command in (("SET", given, "1"), ("DEL", given), ("EXPIRE", given, 0)):
        assert "may only set res:" in holder.peer.ask(*command)
    assert holder.peer.ask("SET", f"res/{job_id}", "1") == b"OK"
    await scene.cancel(job_id)
    assert (await scene.outcome(job_id))[0] == "CANCELLED"
    assert holder.peer.ask("SET", f"res:{job_id}", "1").startswith("NOPERM stale_attempt")
    assert holder.peer.ask("GET", given).startswith("NOPERM")


async def test_a_name_that_no_input_can_have_reads_as_absent(scene):
    assert await (await scene.redis("worker")).get("input:-") is None


async def test_the_shared_login_never_gives_a_result_to_another_tenants_job(scene, store):
    job_id, held = unique("twin"), []
    for tenant in (Tenant(scene), Tenant(scene)):
        worker = await scene.worker(max_parallel_jobs=1)
        assert not store.exists(OWN_LOGIN + worker.id)
        held.append((tenant, worker, log_in(scene), *await tenant.submit(worker, job_id)))
    assert "several jobs have the id" in log_in(scene).ask("SET", f"res:{job_id}", "0")
    inputs = [peer.ask("GET", given) for _, _, peer, _, given in held]
    for (tenant, worker, peer, job, _), payload in zip(held[::-1], inputs[::-1], strict=True):
        assert peer.ask("SET", f"res:{job_id}", payload) == b"OK"
        await report(worker, job)
        result = await eventually(lambda tenant=tenant: tenant.peer.ask("GET", f"res:{job_id}"))
        assert json.loads(result) == {"of": tenant.name}
        assert "no open attempt" in peer.ask("SET", f"res:{job_id}", "0")
    with pytest.raises(redis.ResponseError, match="ambiguous_job_id"):
        await scene.store.get(f"res:{job_id}")


async def test_a_login_stops_working_when_its_key_or_token_does(scene):
    tenant, worker_id = Tenant(scene), unique("worker")
    rotated, token = tenant.new_key("publisher"), scene.credential(worker_id)
    logins = [(tenant.key["name"], tenant.key["key"]), (rotated["name"], rotated["key"])]
    logins.append((worker_id, token))
    assert refusal_of(scene, worker_id, token + "x").startswith("WRONGPASS")
    assert refusal_of(scene, rotated["name"], tenant.key["key"]).startswith("WRONGPASS")
    peers = [log_in(scene, *login) for login in logins]
    assert scene.http.delete(f"/keys/{tenant.key['id']}").is_success
    scene.post(f"/keys/{rotated['id']}/rotate", {})
    scene.revoke(worker_id)
    assert refusal_of(scene, "nobody", "wrong").startswith("WRONGPASS")  # it has caught up now
    for peer, login in zip(peers, logins, strict=True):
        reply = peer.ask("SET", "ctx:late", "1")
        assert reply == CLOSED or "revoked, replaced or has expired" in reply
        assert refusal_of(scene, *login).startswith("WRONGPASS")
        assert login[1] not in scene.mesh.logs()
    assert tenant.peer.reply() == CLOSED  # though it was idle


async def test_without_the_verifier_a_new_login_is_told_to_try_again(scene):
    known, new = ((name, scene.credential(name)) for name in (unique("known"), unique("new")))
    log_in(scene, *known)
    scene.mesh.kill("verifier", signal.SIGSTOP)
    try:
        assert refusal_of(scene, *known) == b"OK"
        assert refusal_of(scene, *new).startswith("LOADING unavailable")
    finally:
        scene.mesh.kill("verifier", signal.SIGCONT)
    assert refusal_of(scene, *new) == b"OK"


async def test_quotas_refuse_uploads_and_connections_but_no_result(scene):
    tenant, worker = Tenant(scene, stored_bytes=50_000, connections=1), await own_worker(scene)
    job, _ = await tenant.submit(worker)
    assert tenant.peer.ask("SET", "a", "x" * 30_000) == b"OK"
    for size in (30_000, 100_000):
        assert "quota stored_bytes of 50000" in tenant.peer.ask("SET", "b", "x" * size)
    assert tenant.peer.ask("SET", "a", "y" * 30_000) == b"OK"
    assert "quota_exceeded" in tenant.peer.ask("MSET", *(x for n in range(99) for x in (n, "")))
    assert worker.peer.ask("SET", f"res:{job.job_request.job_id}", "1" * 100_000) == b"OK"
    assert tenant.peer.ask("DEL", "a") == 1
    assert tenant.peer.ask("SET", "b", "x" * 20_000) == b"OK"
    login = tenant.key["name"], tenant.key["key"]
    assert "quota connections of 1" in refusal_of(scene, *login)
    assert tenant.peer.ask("QUIT") == b"OK"
    await eventually(lambda: refusal_of(scene, *login) == b"OK")
    await eventually(lambda: scene.refusals("quota_exceeded") >= 4)


async def test_removing_a_tenant_erases_its_uploads_and_no_others(scene, store):
    removed, kept, before = Tenant(scene), Tenant(scene), set(store.scan_iter("upload:*", 5000))
    for tenant in (removed, kept):
        tenant.peer.ask("MSET", *(x for n in range(1200) for x in (f"ctx:{n}", tenant.name)))
        store.set(upload_key(tenant.name, "claimed"), "input:job:1")
    assert scene.http.delete(f"/tenants/{removed.name}").is_success
    await eventually(lambda: not store.exists(upload_key(removed.name, "claimed")))
    assert not store.hexists("upload:bytes", removed.name)
    assert store.delete(upload_key(kept.name, "claimed"))
    assert kept.peer.ask("DEL", *(f"ctx:{n}" for n in range(1200))) == 1200
    assert set(store.scan_iter("upload:*", 5000)) - before <= {b"upload:bytes", b"upload:expiries"}
