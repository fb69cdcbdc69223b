"""A new release on old data, and an old release on new data."""

import json
import sqlite3
from contextlib import closing

import nats
import pytest
from redis import Redis

from capward_cli import main
from tests.support.log import grow
from tests.support.mesh import Mesh


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def age(folder):
    """As a release would have left it that had no evaluator, and knew of something else."""
    state = json.loads((folder / "state.json").read_text())
    del state["nats"]["evaluator"], state["redis"]["evaluator"], state["callout_key"]
    state["unheard_of_key"], state["nats"]["retired"] = "kept", "kept"
    (folder / "state.json").write_text(json.dumps(state))
    for path in (folder / "secrets/evaluator").iterdir():
        path.unlink()
    for name in ("nats/nats.conf", "redis/redis.conf"):
        (folder / "secrets" / name).write_text("an earlier release's\n")
    return state


def check_upgraded(folder, before):
    after = json.loads((folder / "state.json").read_text())
    added = [after[server].pop("evaluator") for server in ("nats", "redis")]
    assert len({*added, after.pop("callout_key")}) == 3
    assert after | {"ports": None} == before | {"ports": None}
    config = (folder / "secrets/nats/nats.conf").read_text()
    assert all(
        each in config for each in (added[0], before["stream_key"], before["nats"]["publisher"])
    )
    assert "retired" not in config
    assert "user evaluator on" in (folder / "secrets/redis/redis.conf").read_text()
    assert added[1] in (folder / "secrets/evaluator/redis_url").read_text()


@pytest.mark.parametrize("command", [["init"], ["deploy", "render"]])
def test_rendering_keeps_every_secret_and_adds_those_that_are_missing(tmp_path, command):
    command = [*command, "--dir", str(tmp_path)]
    assert main.run(command) == 0
    before = age(tmp_path)
    assert main.run(command) == 0
    check_upgraded(tmp_path, before)
    once = files(tmp_path)
    assert main.run(command) == 0
    assert files(tmp_path) == once


@pytest.mark.slow
def test_up_starts_a_new_service_on_old_data(tmp_path):
    with Mesh(tmp_path) as mesh:
        grow(mesh.http)
        topics, key = mesh.http.get("/topics").json(), mesh.http.get("/evidence/key").text
    before = age(tmp_path)
    with Mesh(tmp_path) as mesh:
        assert mesh.http.get("/status").json()["healthy"]
        assert (mesh.http.get("/topics").json(), mesh.http.get("/evidence/key").text) == (
            topics,
            key,
        )
    check_upgraded(tmp_path, before)


def refuses(servers, services, cause):
    processes = {name: servers.start_service(name, wait=False) for name in services}
    for name, process in processes.items():
        assert process.wait(60) == 2
        assert cause in (servers.directory / f"{name}.log").read_text()


async def test_newer_data_in_redis_or_a_stream_is_refused_untouched(plain_servers):
    owners = {"dispatcher": "dispatch", "projector": "sys:workers", "evaluator": "placement"}
    async with await nats.connect(plain_servers.nats_url) as bus:
        newer = {"name": "CAPWARD_SUBMISSIONS", "description": "capward format 99"}
        await bus.jetstream().add_stream(**newer, subjects=["sys.job.submit"])
        await bus.jetstream().publish("sys.job.submit", b"newer")
        with Redis.from_url(plain_servers.redis_url) as redis:
            data = {f"{prefix}:format".encode(): b"99" for prefix in owners.values()}
            redis.mset(data)
            plain_servers.start_service("evidence", wait=False)
            plain_servers.start_service("registry")
            refuses(plain_servers, [*owners, "validator"], "has format 99; this release reads")
            assert {key: redis.get(key) for key in redis.scan_iter() if b"cfg:" not in key} == data
        state = (await bus.jetstream().stream_info(newer["name"])).state
    assert (state.messages, state.consumer_count) == (1, 0)


@pytest.mark.parametrize("newer", ["index", "segment"])
def test_newer_evidence_files_are_refused_untouched(plain_servers, newer):
    folder = plain_servers.environment["CAPWARD_DATA_DIR"]
    (folder / "archive" / "00000001").mkdir(parents=True)
    (folder / "archive/00000001/segment.json").write_text('{"format": 99}')
    if newer == "index":
        with closing(sqlite3.connect(folder / "index-0.sqlite")) as db:
            db.executescript("CREATE TABLE later (a); PRAGMA user_version = 99")
    before = files(folder)
    name = {"index": "index-0.sqlite", "segment": "00000001"}[newer]
    refuses(plain_servers, ["evidence"], f"{name} has format 99; this release reads")
    assert before.items() <= files(folder).items()
