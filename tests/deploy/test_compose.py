"""compose.yaml as Compose reads it, and its commands as plain processes. No image is run."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

from capward.mesh.connect.connection_file import ConnectionFile
from capward.mesh.protocol import documents
from capward.mesh.runtime.settings import SERVICES
from capward_cli.local import ports, programs, temporary
from capward_cli.local.ports import LOOPBACK
from tests.deploy.first_job import double
from tests.support.mesh import CAPWARD, listens, until

ROOT = Path(__file__).parents[2]
HOME = "/var/lib/capward"
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def published():
    return ports.choose(0, None, print)


@pytest.fixture(scope="module")
def containers(published):
    has_plugin = shutil.which("docker") and not (
        subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    compose = ["docker", "compose"] if has_plugin else ["docker-compose"]
    variables = {
        "CAPWARD_PORT": published.http,
        "CAPWARD_NATS_PORT": published.nats,
        "CAPWARD_REDIS_PORT": published.payloads,
        "CAPWARD_GRPC_PORT": published.grpc,
    }
    config = subprocess.check_output(
        [*compose, "-f", ROOT / "compose.yaml", "config"], env=temporary.own_environment(variables)
    )
    return documents.load(config, "config.yaml")["services"]


def mounts(container):
    """Each volume by its path, from the short form or the long one."""
    pairs = (
        each.split(":")[:2] if isinstance(each, str) else (each["source"], each["target"])
        for each in container["volumes"]
    )
    return {target: source for source, target in pairs}


@pytest.mark.heavy
def test_redis_is_not_published_and_the_rest_only_on_loopback(containers):
    assert containers.keys() == {"init", "nats", "redis", *SERVICES}
    found = {name: each["ports"] for name, each in containers.items() if "ports" in each}
    assert found.keys() == {"gateway", "nats", "payloads"}
    assert all(LOOPBACK in str(port) for each in found.values() for port in each)
    assert not any("container_name" in each for each in containers.values())  # it bars --scale


@pytest.mark.heavy
def test_no_container_is_root_or_sees_anothers_secrets(containers):
    assert "\nUSER 10001:10001\n" in DOCKERFILE
    assert {each["user"] for each in containers.values()} == {"10001:10001"}
    for name in containers.keys() - {"init"}:
        assert "healthcheck" in containers[name]
        assert set(mounts(containers[name]).values()) <= {f"{name}-secrets", f"{name}-data"}


@pytest.mark.heavy
def test_the_image_owns_every_folder_that_init_writes_to(containers):
    made = re.search(r"mkdir -p (.*?)&&", DOCKERFILE, re.DOTALL)[1].replace("\\", "").split()
    assert mounts(containers["init"]).keys() == {HOME, *(f"{HOME}/{each}" for each in made)}


class Engine:
    """Stands in for Docker: a folder per container with only its volumes, and loopback ports."""

    def __init__(self, directory, containers, published):
        self.directory, self.containers, self.published = directory, containers, published
        self.taken = list(msgspec.structs.astuple(published))
        servers = programs.find_servers()
        self.programs = {f"{name}-server": program for name, program in servers.items()}

    def create(self, name):
        """Return the command, and the arguments with which to run anything in the container."""
        container, home = self.containers[name], self.directory / name
        for target, volume in sorted(mounts(container).items()):
            link = home / Path(target).relative_to(HOME)
            (self.directory / volume).mkdir(exist_ok=True)
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(self.directory / volume)
        self.taken.append(ports.free_port(self.taken))
        here = {
            HOME: home,
            "0.0.0.0": LOOPBACK,
            "nats:": f"{LOOPBACK}:",
            "redis:": f"{LOOPBACK}:",
            "4222": self.published.nats,
            "6379": self.published.redis,
            "6380": self.published.payloads,
            "9080": self.published.grpc,
            "8081": self.published.http,
            "8080": self.taken[-1],
        }
        pattern = "|".join(rf"(?<!\d){re.escape(each)}" for each in here)

        def local(text):
            return re.sub(pattern, lambda found: str(here[found[0]]), text)

        command = list(map(local, container["command"]))
        if "build" in container:
            command.insert(0, CAPWARD)
        command[0] = self.programs.get(command[0], command[0])
        variables = {key: local(text) for key, text in container.get("environment", {}).items()}
        environment = temporary.own_environment({"CAPWARD_DIR": home} | variables)
        return command, {"cwd": home, "env": environment}


@pytest.mark.slow
@pytest.mark.heavy
async def test_its_commands_and_variables_run_a_job_as_plain_processes(
    containers, published, tmp_path
):
    engine = Engine(tmp_path, containers, published)
    init, in_init = engine.create("init")

    def env(role):
        command = [CAPWARD, "env", "--role", role, "--json"]
        return json.loads(subprocess.check_output(command, **in_init))

    subprocess.run(init, check=True, **in_init)
    admin = env("admin")
    subprocess.run(init, check=True, **in_init)  # as on every `docker compose up`
    roles = {role: env(role) for role in ("worker", "publisher")}
    logins = ConnectionFile(
        admin["CAPWARD_URL"],
        admin["CAPWARD_API_KEY"],
        nats={role: each["NATS_URL"] for role, each in roles.items()},
        redis={role: each["REDIS_URL"] for role, each in roles.items()},
    )
    with ExitStack() as running:

        def start(name):
            command, inside = engine.create(name)
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, **inside)
            running.callback(temporary.stop, process)
            return name, inside

        def is_healthy(name, inside):
            kind, program, *arguments = containers[name]["healthcheck"]["test"]
            assert (kind, program) == ("CMD", "python")
            command = [sys.executable, *arguments]
            return not subprocess.call(command, stderr=subprocess.DEVNULL, **inside)

        start("nats")
        start("redis")
        until(lambda: listens(published.nats) and listens(published.redis))
        for replica in [start(name) for name in (*SERVICES, "validator")]:
            until(lambda replica=replica: is_healthy(*replica), 60)
        assert "@" not in logins.nats["worker"] + logins.redis["worker"]
        assert await double(logins, 3) == 6
        flags = json.loads(subprocess.check_output([CAPWARD, "status", "--json"], **in_init))[
            "flags"
        ]
        assert flags["schema_enforcement"] == flags["worker_attestation"] == "enforce"
        (host := tmp_path / "host").mkdir()  # as docs/backup.md says
        for name in ("state.json", "connection.json"):
            shutil.copy(in_init["cwd"] / name, host)
        backup = [CAPWARD, "backup", host / "mesh.zip", "--dir", host]
        subprocess.run(backup, check=True, env=temporary.own_environment())
