"""The registry through HTTP, on a mesh with two replicas of it."""

import hashlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import argon2
import pytest
from redis import Redis

from capward.mesh.protocol.limits import SCHEMA_BYTES
from capward.mesh.schemas.references import DRAFTS
from tests.registry import examples
from tests.support.actors import unique
from tests.support.mesh import Mesh, until


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("mesh"), "--scale", "registry=2") as running:
        yield running


@pytest.fixture
def http(mesh):
    return mesh.http


@pytest.fixture(scope="module")
def store(mesh):
    with Redis.from_url(mesh.service_env("registry")["CAPWARD_REDIS_URL"]) as redis:
        yield redis


def document(store, scope_id):
    return json.loads(store.get(f"cfg:system:{scope_id}"))


def verdict(response):
    return response.status_code, response.json().get("code") if response.content else None


def put_schema(http, schema_id, schema):
    return verdict(http.post("/schemas", json={"id": schema_id, "schema": schema}))


def put_topic(http, name, **fields):
    return verdict(http.post("/topics", json={"name": name, "pool": "default"} | fields))


def evidence(http, count, **filters):
    def found():
        items = http.get("/evidence", params={"limit": 1000} | filters).json()["items"]
        return len(items) >= count and items[::-1]

    return until(found)


def test_first_start_stores_the_default_flags(store):
    assert document(store, "default")["data"] == examples.DEFAULT["data"]


@pytest.mark.parametrize("example", examples.DOCUMENTS, ids=lambda each: each["scope_id"])
def test_example_document_is_stored_as_it_was_posted(http, store, example):
    put_schema(http, "demo/EchoInput", examples.SCHEMA)
    assert verdict(http.post("/config", json=example)) == (204, None)
    stored = document(store, example["scope_id"])
    assert set(stored) == {"scope", "scope_id", "data", "revision", "updated_at"}
    assert stored["data"].items() >= example["data"].items()


def test_topic_is_stored_tidy_and_only_a_change_raises_the_revision(http, store):
    name = f"job.{unique('tidy')}"
    assert put_topic(http, name, requires=[" gpu", "cpu", "gpu"]) == (201, None)
    first = document(store, "topics")
    assert first["data"][name] == {
        "name": name,
        "pool": "default",
        "input_schema_id": None,
        "output_schema_id": None,
        "pack_id": None,
        "requires": ["cpu", "gpu"],
        "risk_tags": [],
        "status": "active",
    }
    assert put_topic(http, name, requires=["cpu", "gpu"]) == (200, None)
    assert document(store, "topics") == first
    assert verdict(http.delete(f"/topics/{name}")) == (204, None)
    assert document(store, "topics")["revision"] == first["revision"] + 1
    assert verdict(http.get(f"/topics/{name}")) == (404, "not_found")


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "echo"},
        {"name": "job.*"},
        {"pool": ""},
        {"pool": "No Pool"},
        {"pools": ["one", "two"]},
        {"status": "paused"},
        {"max_retries": -1},
        {"timeout_seconds": 0},
        {"requires": [str(number) for number in range(101)]},
        {"input_schema": "misspelt"},
    ],
)
def test_bad_topic_is_refused(http, fields):
    assert put_topic(http, **{"name": "job.bad"} | fields) == (400, "invalid_request")
    assert http.get("/topics/job.bad").status_code == 404


@pytest.mark.parametrize(
    "data",
    [
        {"boundary_hardening": {"worker_attestation": "strict"}},
        {"boundary_hardening": {"worker_atestation": "warn"}},
        {"boundary_hardening": {"worker_readiness_required": 2}},
        {"boundary_hardening": "enforce"},
        {"WORKER_ATTESTATION": "enforce"},
        {"pools": {"pools": {"default": {"status": "asleep"}}}},
        {"timeouts": {"topics": {"job.a": {"max_retries": 101}}}},
    ],
)
def test_bad_setting_is_refused_and_changes_nothing(http, store, data):
    before = document(store, "default")
    assert verdict(http.post("/config", json=data)) == (400, "invalid_request")
    assert document(store, "default") == before


def test_flag_applies_to_the_very_next_job(http):
    topic, schema_id = f"job.{unique('live')}", unique("live/In")
    put_schema(http, schema_id, {"type": "string"})
    put_topic(http, topic, input_schema_id=schema_id)

    def submit(mode):
        http.post("/config", json={"boundary_hardening": {"schema_enforcement": mode}})
        return http.post("/jobs", json={"topic": topic, "payload": 1})

    assert "warnings" not in submit("off").json()
    assert verdict(submit("enforce")) == (400, "schema_validation_failed")
    assert submit("warn").json()["warnings"][0]["code"] == "schema_validation_failed"


def test_other_documents_keep_the_keys_that_a_patch_leaves_out(http, store):
    address = {"scope": "org", "scope_id": unique("org")}
    assert http.get("/config", params=address).status_code == 404
    for data in ({"a": {"x": 1}, "b": 1, "c": 1}, {"a": {"y": 2}, "c": None}):
        http.put("/config", json=address | {"data": data})
    read = http.get("/config", params=address | {"envelope": True}).json()
    assert (read["data"], read["revision"]) == ({"a": {"y": 2}, "b": 1}, 2)
    assert read == json.loads(store.get(f"cfg:org:{address['scope_id']}"))


def test_token_is_shown_once_and_no_hash_ever(mesh, http, store):
    worker = unique("worker")
    body = {"worker_id": worker, "allowed_pools": ["default"], "allowed_topics": ["job.a.>"]}
    hidden, answers = ["$argon2id"], []
    for status in (201, 200):
        answer = http.post("/workers/credentials", json=body)
        token, record = answer.json()["token"], document(store, "workers")["data"][worker]
        hashed = record["credential_hash"]
        assert answer.status_code == status
        assert re.fullmatch("[0-9a-f]{64}", token)
        assert re.fullmatch(r"\$argon2id\$v=19\$m=65536,t=3,p=1\$[^$=]{22}\$[^$=]{43}", hashed)
        assert argon2.PasswordHasher().verify(hashed, token)
        assert record.keys() - {"previous"} == examples.WORKERS["data"]["worker-demo-1"].keys()
        hidden += [token, hashlib.sha256(token.encode()).hexdigest(), hashed[-43:]]
        answers.append(answer.text.replace(token, ""))
    answers += [
        http.get("/workers/credentials").text,
        http.get("/config?scope_id=workers&envelope=true").text,
        json.dumps(evidence(http, 4, worker=worker)),
    ]
    assert all(worker in text for text in answers)
    assert not [secret for secret in hidden if secret in "".join([*answers, mesh.logs()])]
    assert token not in json.dumps(document(store, "workers"))


def test_revocation_keeps_the_record_until_a_new_token_is_issued(http, store):
    worker = unique("worker")
    path = f"/workers/credentials/{worker}"
    assert verdict(http.delete(path)) == (404, "not_found")
    http.post("/workers/credentials", json={"worker_id": worker})
    assert http.delete(path).status_code == 204
    revoked = document(store, "workers")["data"][worker]
    assert revoked["revoked_at"]
    assert http.delete(path).status_code == 204
    patch = {"scope_id": "workers", "data": {worker: revoked | {"revoked_at": None}}}
    assert verdict(http.post("/config", json=patch)) == (409, "conflict")
    assert document(store, "workers")["data"][worker] == revoked
    http.post("/workers/credentials", json={"worker_id": worker})
    renewed = document(store, "workers")["data"][worker]
    assert renewed["revoked_at"] is None
    assert "previous" not in renewed


def test_one_worker_under_a_prefix_is_revoked_alone(http, store):
    prefix = unique("ocr")
    http.post("/workers/credentials", json={"worker_id": f"{prefix}-*"})
    assert http.delete(f"/workers/credentials/{prefix}-7").status_code == 204
    records = document(store, "workers")["data"]
    assert records[f"{prefix}-7"]["revoked_at"]
    assert not records[f"{prefix}-*"]["revoked_at"]


@pytest.mark.parametrize("worker_id", ["", "*", "a b", "a.>", "a*b", "a..b", "a" * 129])
def test_worker_id_that_cannot_be_a_subject_is_refused(http, worker_id):
    answer = http.post("/workers/credentials", json={"worker_id": worker_id})
    assert verdict(answer) == (400, "invalid_id")


def test_change_is_recorded_as_intent_then_outcome(http):
    name = f"job.{unique('told')}"
    put_topic(http, name)
    http.delete(f"/topics/{name}")
    records = evidence(http, 4, topic=name)
    assert [each["kind"] for each in records] == ["registry.intent", "registry.outcome"] * 2
    assert {each["actor"] for each in records} == {"key:admin"}
    assert records[0]["operation"] == records[1]["operation"] != records[2]["operation"]
    put, applied, delete, _ = (each["detail"] for each in records)
    assert (put["action"], put["before"], applied["result"]) == ("topic.put", None, "applied")
    assert (delete["before"], delete["after"]) == (put["after"], None)


def test_concurrent_writes_through_two_replicas_lose_nothing(mesh, http, store):
    assert len(mesh.pids("registry")) == 2
    names = {f"job.{unique('race')}" for _ in range(50)}
    with ThreadPoolExecutor(50) as pool:
        assert set(pool.map(lambda name: put_topic(http, name), names)) == {(201, None)}
    assert names <= document(store, "topics")["data"].keys()
    assert names <= {topic["name"] for topic in http.get("/topics").json()["items"]}

    def applied():
        records = evidence(http, 1, kind="registry.outcome")
        return {each.get("topic") for each in records if each["detail"]["result"] == "applied"}

    until(lambda: names <= applied())


@pytest.mark.parametrize("draft", DRAFTS)
def test_schema_is_checked_against_its_draft_and_stored_raw(http, store, draft):
    name, schema = unique("drafts/S"), {"$schema": DRAFTS[draft], "type": "object"}
    assert put_schema(http, name, schema | {"required": "a"}) == (400, "schema_invalid")
    assert put_schema(http, name, schema | {"items": {"title": 1}}) == (400, "schema_invalid")
    assert put_schema(http, name, schema) == (204, None)
    assert json.loads(store.get(f"schema:{name}")) == schema
    assert store.zscore("schema:index", name)
    assert http.get(f"/schemas/{name.replace('/', '%2F')}").json()["schema"] == schema
    assert http.delete(f"/schemas/{name}").status_code == 204
    assert (store.get(f"schema:{name}"), store.zscore("schema:index", name)) == (None, None)


@pytest.mark.parametrize("field", ["input_schema_id", "output_schema_id"])
def test_missing_schema_cannot_be_bound_nor_a_bound_one_deleted(http, field):
    topic, name = f"job.{unique('bound')}", unique("bound/S")
    assert put_topic(http, topic, **{field: name}) == (400, "schema_not_found")
    patch = {"scope_id": "topics", "data": {topic: {"pool": "default", field: name}}}
    assert verdict(http.post("/config", json=patch)) == (400, "schema_not_found")
    put_schema(http, name, {})
    assert put_topic(http, topic, **{field: name}) == (201, None)
    assert verdict(http.delete(f"/schemas/{name}")) == (409, "schema_in_use")
    put_topic(http, topic)
    assert verdict(http.delete(f"/schemas/{name}")) == (204, None)


def test_referenced_schema_can_be_changed_but_not_broken_or_deleted(http):
    part, whole, topic = unique("lib/Part"), unique("app/Whole"), f"job.{unique('ref')}"
    schema = {"items": {"$ref": f"{part}#/$defs/item"}}
    assert put_schema(http, whole, schema) == (400, "schema_not_found")
    put_schema(http, part, {"$defs": {"item": {"type": "string"}}})
    assert put_schema(http, whole, schema) == (204, None)
    assert put_schema(http, part, {}) == (409, "schema_in_use")
    assert verdict(http.delete(f"/schemas/{part}")) == (409, "schema_in_use")
    put_topic(http, topic, input_schema_id=whole)
    job = {"topic": topic, "payload": [1]}
    assert "warnings" in http.post("/jobs", json=job).json()
    put_schema(http, part, {"$defs": {"item": {"type": "integer"}}})
    assert "warnings" not in http.post("/jobs", json=job).json()


def test_registering_a_schema_fetches_nothing(http, tmp_path):
    file = tmp_path / "schema.json"
    file.write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(0)
        for target in (f"http://127.0.0.1:{listener.getsockname()[1]}/s.json", file.as_uri()):
            assert put_schema(http, "far/S", {"$ref": target}) == (400, "schema_not_found")
            assert put_schema(http, "far/S", {"$schema": target}) == (400, "schema_invalid")
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_schema_may_have_one_mebibyte_and_no_more(http):
    name, text = unique("big/S"), "x" * (SCHEMA_BYTES - len('{"title":""}'))
    assert put_schema(http, name, {"title": text + "x"}) == (413, "schema_too_large")
    assert put_schema(http, name, {"title": text * 4}) == (413, "schema_too_large")
    assert put_schema(http, name, {"title": text}) == (204, None)
    assert http.get(f"/schemas/{name}").json()["schema"] == {"title": text}


def test_schema_with_many_thousand_parts_is_registered(http):
    schema = {"properties": {f"p{n}": {"type": "string", "maxLength": 5} for n in range(24_000)}}
    assert put_schema(http, unique("wide/S"), schema) == (204, None)


@pytest.mark.parametrize("draft", DRAFTS)
def test_schema_may_nest_a_hundred_levels_and_no_more(http, draft):
    def nested(levels):
        schema = json.loads('{"items":' * (levels - 1) + "{}" + "}" * (levels - 1))
        return schema | {"$schema": DRAFTS[draft]}

    assert put_schema(http, unique("deep/S"), nested(100)) == (204, None)
    assert put_schema(http, unique("deep/S"), nested(101)) == (400, "schema_invalid")


@pytest.mark.parametrize("schema_id", ["", "index", "a b", "a//b", "../a", "url:a"])
def test_schema_id_that_cannot_be_a_key_is_refused(http, schema_id):
    assert put_schema(http, schema_id, {}) == (400, "invalid_id")


def test_tenants_and_their_keys_are_recorded_and_out_of_the_config_routes_reach(http, store):
    names = [unique("Tenant ") for _ in range(8)]

    def add(name):
        http.post("/tenants", json={"name": name}).raise_for_status()
        key = {"name": unique("key"), "role": "viewer", "tenant": name}
        return http.post("/keys", json=key).raise_for_status().json()

    with ThreadPoolExecutor(8) as pool:  # on both replicas at once
        keys = [*pool.map(add, names)]
    stored = store.get("cfg:registry:tenants")
    assert len({json.loads(stored)["data"][name]["account"] for name in names}) == 8
    applied = [
        each["detail"]["action"]
        for each in http.get("/evidence", params={"tenant": names[0]}).json()["items"]
        if each["detail"].get("result") == "applied"
    ]
    assert applied == ["key.issue", "key.issue", "tenant.put"]
    assert http.get("/evidence", headers={"X-API-Key": keys[0]["key"]}).json()["items"] == []

    patch = {"scope_id": "tenants", "data": {names[0]: None}}
    assert http.post("/config", json=patch | {"scope": "registry"}).status_code == 400
    assert http.get("/config?scope=registry&scope_id=tenants").status_code == 400
    http.post("/config", json=patch | {"scope": "system"})
    assert store.get("cfg:registry:tenants") == stored
