"""Coming from a pools.yaml, or from Cordum."""

import json

import pytest
from argon2 import PasswordHasher
from redis import Redis

from tests.support.actors import unique

TOKEN = "ab" * 32
POOLS = (
    "topics:\r\n  job.old.one: old # main\r\n  job.old.two: [spare, old]\r\n  job.old.*: old\r\n"
)


@pytest.mark.slow
def test_an_empty_registry_is_filled_from_the_map_once(new_mesh, tmp_path):
    file = tmp_path / "pools.yaml"
    file.write_text(
        POOLS + "pools:\r\n  old: {requires: [gpu]}\r\n  spare:\r\n", "utf-16", newline=""
    )
    mesh = new_mesh("--pools", str(file))
    stored = mesh.http.get("/config", params={"scope_id": "topics"}).json()
    empty = dict.fromkeys(("input_schema_id", "output_schema_id", "pack_id"))
    plain = empty | {"requires": [], "risk_tags": [], "status": "active"}
    assert stored == {
        "job.old.one": plain | {"name": "job.old.one", "pool": "old"},
        "job.old.two": plain | {"name": "job.old.two", "pool": "spare", "pools": ["old", "spare"]},
    }
    assert "job.old.*" in mesh.logs()
    for name in stored:
        mesh.http.delete(f"/topics/{name}")
    mesh.kill("registry")
    mesh.wait_healthy()
    mesh.http.post("/config", json={"pools": {"topics": {"job.old.three": "old"}}})
    assert "--add-missing" in mesh.cli("import", "pools", file).stdout
    assert mesh.http.get("/topics").json()["registry_empty"]
    assert mesh.cli("import", "pools", file, "--add-missing").returncode == 0
    assert mesh.http.get("/config", params={"scope_id": "topics"}).json() == stored


def test_a_map_that_is_posted_fills_an_empty_registry(mesh):
    assert mesh.http.get("/topics").json()["registry_empty"]
    mesh.http.post("/config", json={"pools": {"Topics": {"job.posted": "old"}}})
    assert [each["name"] for each in mesh.http.get("/topics").json()["items"]] == ["job.posted"]


async def test_a_cordum_deployment_is_copied_and_its_tokens_keep_working(
    scene, mesh, cli, plain_servers
):
    source, name = Redis.from_url(plain_servers.redis_url), unique("cordum")
    scene.stack.callback(source.close)

    def put(key, data):
        scope, scope_id = key.split(":")
        document = {"scope": scope, "scope_id": scope_id, "data": data, "revision": 7}
        source.set(f"cfg:{key}", json.dumps(document))

    hashed = PasswordHasher(parallelism=1).hash(TOKEN)
    worker = {"credential_hash": hashed, "created_by": "ops@acme", "agent_id": "a-1"}
    worker |= {"created_at": "2026-04-07T10:00:00.123456789Z"}
    topics = {
        "job.c.read": {"pool": "c-one", "input_schema_id": "c/In", "risk_tag_deriver": "amount"},
        "job.c.write": {"pool": "c-one", "risk_tags": ["write"], "status": "active"},
        "job.c.broken": {"pool": "c-one", "input_schema_id": "c/Remote"},
        "tenant:acme:job.c.read": {"pool": "c-one"},
    }
    put("system:topics", topics)
    put("system:workers", {name: worker, "bad id": worker})
    pools = {"Topics": {"job.c.read": ["c-one", "c-two"]}, "Pools": {"c-two": {"Requires": None}}}
    put("system:default", {"pools": pools, "budget": {"daily": 5}})
    policy = "rules:\n- {id: w, match: {risk_tags: [write]}, decision: deny}"
    put("system:policy", {"bundles": {"c/safety": {"content": policy}}})
    put("org:acme", {"theme": "dark"})
    source.set("schema:c/In", '{"$ref": "https://c.example/base"}')  # not in the trimmed index
    source.set("schema:c/Base", '{"$id": "https://c.example/base", "type": "object"}')
    source.set("schema:c/Remote", '{"$ref": "https://c.example/absent"}')
    source.set("wf:def:x", "{}")
    dump = {key: source.dump(key) for key in source.keys()}  # noqa: SIM118 (it is no dict)
    command = ("import", "cordum", "--redis", plain_servers.redis_url)

    before = mesh.http.get("/export").json()
    printed = cli(*command, "--dry-run")
    assert mesh.http.get("/export").json() == before
    for named in ("tenant:acme", "bad id", "c/Remote", "wf:*", "safety policy c/safety", "deriver"):
        assert named in printed
    assert hashed not in printed + cli(*command)
    stored = mesh.http.get("/config", params={"scope_id": "topics"}).json()
    assert [stored[f"job.c.{end}"]["status"] for end in ("read", "write", "broken")] == [
        *("active", "disabled", "disabled")
    ]
    assert stored["job.c.read"]["risk_tag_deriver"] == "amount"
    credential = mesh.http.get("/config", params={"scope_id": "workers"}).json()[name]
    assert (credential["allowed_pools"], credential["agent_id"]) == (["c-one", "c-two"], "a-1")
    assert mesh.http.get("/config?scope=org&scope_id=acme").json() == {"theme": "dark"}
    assert mesh.http.get("/config").json()["budget"] == {"daily": 5}
    scene.flags(worker_attestation="enforce")
    running = await scene.worker(name, TOKEN, pool="c-two")
    job_id = await scene.submit(topic="job.c.read")
    assert await running.work() == job_id

    assert cli(*command, "--json")["changed"] is False
    assert {key: source.dump(key) for key in dump} == dump
    cli("topic", "add", "job.c.read", "--max-retries", 9)
    cli("credential", "rotate", name)
    put("system:workers", {name: worker | {"revoked_at": "2026-05-01T00:00:00Z"}})
    steps = {
        s["name"]: s["action"]
        for s in cli(*command, "--without-policy", "--json")["steps"]
        if s["type"] == "topic"
    }
    assert (steps["job.c.read"], steps["job.c.write"]) == ("keep", "update")
    assert mesh.http.get("/topics/job.c.read").json()["max_retries"] == 9
    assert mesh.http.get("/config", params={"scope_id": "workers"}).json()[name]["revoked_at"]
