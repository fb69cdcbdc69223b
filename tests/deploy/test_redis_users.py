"""The generated Redis configuration, on a real server."""

import pytest
from redis import Redis
from redis.exceptions import AuthenticationError, NoPermissionError, ResponseError

from capward_cli.local.redis_config import RULES

EVERYONE = set(RULES)


@pytest.fixture(scope="module")
def users(servers):
    clients = {name: Redis.from_url(servers.redis[name]) for name in RULES}
    yield clients
    for client in clients.values():
        client.close()


def who_may(users, *command):
    allowed = set()
    for name, client in users.items():
        try:
            client.execute_command(*command)
        except NoPermissionError:
            continue
        allowed.add(name)
    return allowed


def test_nobody_connects_without_a_login(servers):
    with Redis.from_url(servers.redis["nobody"]) as client, pytest.raises(AuthenticationError):
        client.ping()


@pytest.mark.parametrize(
    ("key", "readers", "writers"),
    [
        ("cfg:system:workers", "registry", "registry"),
        ("schema:a", "registry", "registry"),
        ("verifier:a", "verifier", "verifier"),
        ("sys:workers:snapshot", "projector", "projector"),
        ("job:a", "dispatcher", "dispatcher"),
        ("dlq:a", "dispatcher", "dispatcher"),
        ("ctx:a", "gateway publisher validator", "gateway publisher"),
        ("input:a", "gateway publisher validator worker", "validator"),
        ("res:a", "gateway publisher validator", "worker"),
        ("output:a", "gateway publisher validator dispatcher", "validator dispatcher"),
    ],
)
def test_who_reads_and_writes(users, key, readers, writers):
    assert who_may(users, "GET", key) == set(readers.split())
    assert who_may(users, "SET", key, "1") == set(writers.split())


@pytest.mark.parametrize(
    "command", ["KEYS *", "CONFIG GET dir", "ACL LIST", "FLUSHALL", "PUBLISH a b", "SCRIPT FLUSH"]
)
def test_nobody_administers_the_server(users, command):
    assert who_may(users, *command.split()) == set()


@pytest.mark.parametrize("command", [("SCAN", 0), ("RANDOMKEY",), ("EVAL", "return 1", 0)])
def test_only_services_list_keys_or_run_scripts(users, command):
    assert who_may(users, *command) == EVERYONE - {"worker", "publisher"}


def test_a_sealed_input_cannot_be_removed_from_outside(users):
    assert who_may(users, "DEL", "input:b") == {"validator"}
    assert who_may(users, "EXPIRE", "input:b", 1) == {"validator", "dispatcher"}


def test_the_dispatcher_seals_and_expires_a_result_but_cannot_alter_it(users):
    assert users["worker"].pipeline().set("res:c", "done").execute() == [True]
    script = "redis.call('COPY', KEYS[1], KEYS[2]); return redis.call('PEXPIRE', KEYS[1], 60000)"
    assert users["dispatcher"].eval(script, 2, "res:c", "output:c") == 1
    assert users["publisher"].get("output:c") == b"done"
    with pytest.raises(ResponseError, match=r"can't access|permission"):
        users["dispatcher"].eval("return redis.call('SET', KEYS[1], 'x')", 1, "res:c")
