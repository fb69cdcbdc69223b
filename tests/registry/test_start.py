"""What a starting registry makes of the data and the environment that it finds."""

import json

import pytest
from redis import Redis

from capward_cli.local import temporary
from tests.registry import examples

STRICT = {
    "SCHEMA_ENFORCEMENT": "enforce",
    "WORKER_ATTESTATION": "warn",
    "WORKER_READINESS_REQUIRED": "true",
}


@pytest.fixture
def store(plain_servers):
    with Redis.from_url(plain_servers.redis_url) as redis:
        yield redis


def test_example_documents_found_in_redis_are_served_and_left_alone(plain_servers, store):
    texts = {f"cfg:system:{each['scope_id']}": json.dumps(each) for each in examples.DOCUMENTS}
    store.mset(texts | {"schema:demo/EchoInput": json.dumps(examples.SCHEMA)})
    plain_servers.start_service("evidence", wait=False)
    plain_servers.start_service("registry", STRICT, wait=False)
    plain_servers.start_service("gateway")
    http = plain_servers.http

    assert [text.decode() for text in store.mget(texts)] == list(texts.values())
    assert http.get("/status").json()["flags"]["worker_attestation"] == "off"
    assert http.get("/config?scope_id=topics&envelope=true").json() == examples.TOPICS
    assert http.get("/topics/job.demo.echo").json()["risk_tags"] == ["internal"]
    assert http.get("/schemas/demo/EchoInput").json()["schema"] == examples.SCHEMA
    (credential,) = http.get("/workers/credentials").json()["items"]
    assert credential.items() < examples.WORKERS["data"]["worker-demo-1"].items()
    assert http.delete("/workers/credentials/worker-demo-1").status_code == 204
    assert json.loads(store.get("cfg:system:workers"))["revision"] == 1


def test_environment_seeds_flags_and_admin_key_on_the_first_start_only(plain_servers, store):
    plain_servers.start_service("evidence", wait=False)
    temporary.stop(plain_servers.start_service("registry", STRICT))
    keys = ["cfg:system:default", "cfg:system:api_keys"]
    first = store.mget(keys)
    assert json.loads(first[0])["data"]["boundary_hardening"] == {
        "schema_enforcement": "enforce",
        "worker_attestation": "warn",
        "worker_readiness_required": True,
    }
    plain_servers.start_service("registry", {"SCHEMA_ENFORCEMENT": "off", "CAPWARD_API_KEY": "new"})
    assert store.mget(keys) == first


@pytest.mark.parametrize(
    ("key", "text", "said"),
    [
        ("cfg:registry:head", b'{"format": 3}', "has format 3; this release reads 2"),
        ("cfg:system:topics", b"[", "cfg:system:topics is not a JSON object"),
    ],
)
def test_data_that_cannot_be_read_stops_the_start_untouched(plain_servers, store, key, text, said):
    store.set(key, text)
    assert plain_servers.start_service("registry", wait=False).wait(30) != 0
    assert said in plain_servers.logs()
    assert "Traceback" not in plain_servers.logs()
    assert (store.dbsize(), store.get(key)) == (1, text)
