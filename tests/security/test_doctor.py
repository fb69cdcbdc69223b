"""`capward doctor` where something is open, missing or wrong."""

import json

import pytest
from redis import Redis

from capward_cli import main
from capward_cli.local.ports import LOOPBACK, free_port
from tests.support.mesh import PlainServers


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with PlainServers(tmp_path_factory.mktemp("plain")) as servers:
        yield servers


def doctor(capsys, *arguments):
    code = main.run(["doctor", "--json", *arguments])
    return code, {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}


@pytest.mark.heavy
def test_everything_is_open_on_plain_servers_and_nothing_is_stored(plain, capsys):
    with Redis.from_url(plain.redis_url) as store:
        store.set("cfg:system:default", "real")
        changes = store.info()["rdb_changes_since_last_save"]
        code, checks = doctor(capsys, "--nats", plain.nats_url, "--redis", plain.redis_url)
        assert store.info()["rdb_changes_since_last_save"] == changes
    assert code == 1
    assert {check["status"] for check in checks.values()} == {"open"}
    assert all("capward deploy render" in check["fix"] for check in checks.values())
    assert len(checks["logins"]["open"]) == 2
    assert "publisher hears workers' own packets on sys.job.result" in checks["tokens"]["open"]
    assert len(checks["replies"]["open"]) == 9


@pytest.mark.heavy
def test_a_check_that_could_not_be_made_is_not_passed(plain, capsys):
    wrong = plain.redis_url.replace("//", "//worker:hunter2@")
    _, checks = doctor(capsys, "--redis", f"worker={wrong}")
    assert {name for name, check in checks.items() if check["status"] != "unchecked"} == {"logins"}
    assert "Redis refused the login given for worker" in checks["config"]["unchecked"]
    assert "hunter2" not in str(checks)


@pytest.mark.heavy
def test_the_text_names_what_is_open_and_its_fix(plain, capsys):
    assert main.run(["doctor", "--redis", plain.redis_url]) == 1
    said = capsys.readouterr().out
    assert "worker may run GET cfg:" in said
    assert "Fix: give Redis the users" in said
    assert said.endswith("5 open, 4 unchecked, 0 closed\n")


@pytest.mark.parametrize(
    ("option", "url", "code"),
    [
        ("--nats", "nats://user:hunter2@{}", 3),
        ("--redis", "redis://user:hunter2@{}", 3),
        ("--nats", "wroker=nats://user:hunter2@{}", 2),
        ("--redis", "nats://user:hunter2@{}", 2),
    ],
)
def test_a_bad_or_dead_address_is_told_without_its_password(capsys, option, url, code):
    assert main.run(["doctor", option, url.format(f"{LOOPBACK}:{free_port()}")]) == code
    assert "hunter2" not in str(capsys.readouterr())


@pytest.mark.heavy
def test_a_url_replaces_one_login_of_a_named_folder(plain, tmp_path, capsys):
    logins = {"nats": {}, "redis": {"worker": plain.redis_url.replace("//", "//worker:wrong@")}}
    (tmp_path / "connection.json").write_text(json.dumps({"api_url": "", "api_key": ""} | logins))
    for option, status in (([], "unchecked"), (["--redis", f"worker={plain.redis_url}"], "open")):
        assert doctor(capsys, "--dir", str(tmp_path), *option)[1]["config"]["status"] == status
