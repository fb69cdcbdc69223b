"""A new mesh is closed, and an existing one keeps its settings."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from redis import Redis
from redis.exceptions import AuthenticationError

from capward.mesh.connect import connection_file
from capward.mesh.policy.records import Flags
from capward_cli import main
from capward_cli.local import boundary, temporary
from capward_cli.local.folder import Folder
from capward_cli.local.ports import LOOPBACK
from capward_registry.settings import Settings
from tests.support.mesh import until

EXAMPLES = Path(__file__).parents[2] / "examples"
CLOSED, OBSERVING = Flags("enforce", "enforce"), Flags("warn", "off")


@pytest.fixture(params=["init", "deploy render"])
def prepare(request, tmp_path):
    """Run the command. Return the registry's first flags, and whether workers share a login."""

    def run(*options, code=0):
        assert main.run([*request.param.split(), "--dir", str(tmp_path), *options]) == code
        logins, settings = connection_file.read(tmp_path), settings_in(tmp_path)
        password = (tmp_path / "secrets/payloads/worker_password").read_text().strip()
        (shared,) = {"@" in logins.nats["worker"], "@" in logins.redis["worker"], bool(password)}
        return settings.seed_flags.as_flags(observe=settings.observe), shared

    return run


def settings_in(folder):
    files = (folder / "secrets/registry").iterdir()
    return Settings.from_environment({f"CAPWARD_{f.name.upper()}_FILE": str(f) for f in files})


def test_a_new_folder_is_closed_and_observe_does_not_open_it_later(prepare, capsys):
    assert prepare() == (CLOSED, False)
    assert prepare("--observe") == (CLOSED, False)
    assert "keeps its settings" in capsys.readouterr().err
    assert prepare("--shared-worker-login") == prepare() == (CLOSED, True)


def test_observe_and_the_end_of_the_shared_login_are_remembered(prepare, capsys):
    assert prepare("--observe") == prepare() == prepare("--observe") == (OBSERVING, True)
    assert not capsys.readouterr().err
    assert prepare("--no-shared-worker-login") == prepare("--observe") == (OBSERVING, False)


@pytest.mark.parametrize("shared", [True, False])
def test_a_released_folder_keeps_what_it_last_ran_with(prepare, tmp_path, shared):
    secrets = dict.fromkeys(("api_key", "token_key", "stream_key"), "a" * 64)
    logins = {"nats": {}, "redis": {"publisher": "old"}, "shared_worker_login": shared}
    (tmp_path / "state.json").write_text(json.dumps({"format": 1, **secrets, **logins}))
    assert prepare("--worker-identities") == (OBSERVING, shared)
    assert connection_file.read(tmp_path).redis["publisher"].startswith("redis://publisher:old@")


def test_the_pool_of_accounts_only_grows(prepare, tmp_path, capsys):
    for options, code, size in (("3", 0, 3), ("", 0, 3), ("5", 0, 5), ("4", 2, 5), ("0", 2, 5)):
        prepare(*["--tenant-accounts", options] * bool(options), code=code)
        assert settings_in(tmp_path).tenant_accounts == size
    assert "may only grow" in capsys.readouterr().err


def test_a_variable_wins_over_either_default():
    seed = Settings.from_environment({"WORKER_ATTESTATION": "WARN"}).seed_flags
    assert seed.as_flags(observe=False) == Flags("enforce", "warn")
    assert seed.as_flags(observe=True) == Flags("warn", "warn")


def test_the_banner_names_what_is_left_open():
    (line,) = boundary.describe(OBSERVING, shared_login=True)
    assert line.startswith("Not enforced: schemas, attestation, a login for each worker.")
    spared = Flags("warn", "enforce", grandfathered=frozenset({"old"}))
    enforced, lacking = boundary.describe(spared, shared_login=False)
    assert "but for grandfathered workers" in enforced
    assert lacking.startswith("Not enforced: schemas.")


def test_up_says_what_it_enforces_and_hands_out_no_worker_login(closed_mesh):
    logins = closed_mesh.connection
    said = until(lambda: "Enforced" in (text := closed_mesh.output.read_text()) and text)
    assert "\nEnforced: schemas, attestation, a login for each worker.\n" in said
    assert f" {logins.nats['worker']}\n" in said
    assert closed_mesh.http.get("/status").json()["flags"]["worker_readiness_required"] is False
    done = closed_mesh.cli("env", "--role", "worker")
    assert "@" not in done.stdout
    assert "capward worker new" in done.stderr


def test_no_role_gets_into_redis_and_the_shared_password_opens_nothing(closed_mesh):
    state = Folder(closed_mesh.directory).load()
    assert urlsplit(closed_mesh.connection.redis["publisher"]).port == state.ports.payloads
    tries = [(user, state.ports.redis) for user in ("worker", "publisher", "gateway")]
    for user, port in [*tries, ("worker", state.ports.payloads)]:
        store = Redis.from_url(f"redis://{user}:{state.redis[user]}@{LOOPBACK}:{port}")
        with store, pytest.raises(AuthenticationError):
            store.ping()


def greeting(mesh, script, topic, env=None):
    worker = subprocess.Popen([sys.executable, script], env=temporary.own_environment(env))
    try:
        done = mesh.cli("job", "submit", topic, '{"name": "Ada"}', "--wait")
    finally:
        temporary.stop(worker)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_first_worker_takes_three_commands(closed_mesh, tmp_path):
    assert closed_mesh.cli("worker", "new", "hello", "--out", tmp_path).returncode == 0
    assert greeting(closed_mesh, tmp_path / "worker.py", "job.hello") == {"greeting": "Hello, Ada!"}


def test_a_stock_worker_needs_only_env_and_its_token(closed_mesh):
    cli = closed_mesh.cli
    assert cli("topic", "add", "job.greet").returncode == 0
    token = cli("credential", "create", "greeter-1", "--topic", "job.greet").stdout
    env = json.loads(cli("env", "--role", "worker", "--json").stdout)
    env["CAPWARD_WORKER_TOKEN"] = token.strip()
    output = greeting(closed_mesh, EXAMPLES / "sdk_worker.py", "job.greet", env)
    assert output == {"greeting": "Hello, Ada!"}
