"""TLS on real servers with generated certificates, and secrets from files.

Nothing here listens beyond 127.0.0.x. Where a test names a wider address, a second fault
stops the program before it opens anything, whether or not the refusal works.
"""

import asyncio
import json
import socket
import ssl
import stat
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import httpx
import pytest
from redis import Redis, exceptions

from capward.client import Client
from capward.errors import UnavailableError
from capward.mesh.base.errors import SetupError
from capward.mesh.connect import redis_client, tls
from capward.mesh.connect.logins import Logins
from capward.mesh.runtime.settings import SERVICES
from capward.wire import api_pb2
from capward.worker import Worker
from capward_cli.local import certificates
from capward_cli.local.exposure import Exposure
from capward_cli.local.folder import Folder
from capward_cli.local.temporary import own_environment
from capward_gateway.settings import Settings
from tests.deploy.first_job import double
from tests.support.mesh import CAPWARD, Mesh, PlainServers

HOST = "127.0.0.2"


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("mesh"), "--tls", "--host", HOST) as running:
        yield running


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with PlainServers(tmp_path_factory.mktemp("plain")) as servers:
        yield servers


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Another CA, and its certificate for `localhost` alone."""
    return certificates.issue(tmp_path_factory.mktemp("other"), ["localhost"])


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in ("NATS_URL", "REDIS_URL", "CAPWARD_TLS_CA", "CAPWARD_DIR"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(f"{name}_FILE", raising=False)


def capward(*args, **env):
    command = [CAPWARD, *map(str, args)]
    return subprocess.run(
        command, env=own_environment(env), input="", capture_output=True, text=True, timeout=60
    )


def saved(path, text):
    path.write_text(text + "\n")
    return str(path)


def service_urls(mesh, name):
    secrets = Folder(mesh.directory).secrets(name)
    return {f"CAPWARD_{each.upper()}_FILE": secrets / each for each in ("nats_url", "redis_url")}


def own(files, *names):
    paths = [Path(each) if each else None for each in (files.cert, files.key, files.ca)]
    return Exposure.from_options(
        "127.0.0.1", list(names), *paths, secure=False, allow_plaintext=False
    )


def test_every_login_is_a_tls_url_and_comes_with_the_ca(mesh):
    logins = mesh.connection
    assert logins.api_url.startswith(f"https://{HOST}:")
    assert {urlsplit(url).scheme for url in logins.nats.values()} == {"tls"}
    assert {urlsplit(url).scheme for url in logins.redis.values()} == {"rediss"}
    printed = json.loads(mesh.cli("env", "--role", "worker", "--json").stdout)
    assert printed["CAPWARD_TLS_CA"] == logins.tls_ca == str(mesh.directory / "tls" / "ca.pem")
    assert logins.tls_ca in mesh.output.read_text()
    keys = (mesh.directory / "tls").glob("*.key")
    assert [stat.S_IMODE(key.stat().st_mode) for key in keys] == [0o600, 0o600]


def test_no_port_answers_in_plain_text(mesh):
    logins = mesh.connection
    with pytest.raises(httpx.TransportError):
        httpx.get(logins.api_url.replace("https", "http"), trust_env=False)
    private = (mesh.directory / "secrets/registry/redis_url").read_text().strip()
    assert urlsplit(private).hostname == "127.0.0.1"
    for secure in (logins.redis["publisher"], private):
        redis = Redis.from_url(secure.replace("rediss", "redis"), protocol=2)
        with redis, pytest.raises(exceptions.ConnectionError):
            redis.ping()
    url = urlsplit(logins.nats["publisher"])
    login = json.dumps({"user": url.username, "pass": url.password})
    with (
        socket.create_connection((HOST, url.port), 15) as connection,
        connection.makefile("rb") as answers,
    ):
        assert json.loads(answers.readline().removeprefix(b"INFO"))["tls_required"]
        connection.sendall(f"CONNECT {login}\r\nPING\r\n".encode())
        assert not answers.readline().startswith((b"+OK", b"PONG"))


def test_grpc_answers_only_those_who_trust_the_ca(mesh, other):
    logins, direct = mesh.connection, [("grpc.enable_http_proxy", 0)]

    def trusting(ca):
        credentials = grpc.ssl_channel_credentials(Path(ca).read_bytes())
        return grpc.secure_channel(logins.grpc_address, credentials, direct)

    def ask(channel):
        request = api_pb2.GetJobStatusRequest(job_id="absent").SerializeToString()
        call = channel.unary_unary("/cordum.v1.CordumApi/GetJobStatus")
        with channel, pytest.raises(grpc.RpcError) as caught:
            call(request, 15, [("x-api-key", logins.api_key)])
        return caught.value.code().name

    assert ask(trusting(logins.tls_ca)) == "NOT_FOUND"
    assert ask(trusting(other.ca)) == "UNAVAILABLE"
    assert ask(grpc.insecure_channel(logins.grpc_address, direct)) == "UNAVAILABLE"


async def test_a_stock_agent_trusts_the_ca_through_ssl_cert_file(mesh, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", mesh.connection.tls_ca)
    assert await double(mesh.connection, 4) == 8


async def test_our_worker_and_client_run_a_job_with_logins_from_files(mesh, monkeypatch, tmp_path):
    logins = mesh.connection
    mesh.http.post("/topics", json={"name": "job.tls", "pool": "tls"}).raise_for_status()
    settings = {
        "NATS_URL_FILE": saved(tmp_path / "nats", logins.nats["worker"]),
        "CAPWARD_TLS_CA": logins.tls_ca,
    }
    lines = "\n".join(f"{name}={value}" for name, value in settings.items())
    worker = Worker(pool="tls", heartbeat_seconds=0.1, env_file=saved(tmp_path / ".env", lines))

    @worker.job("job.tls")
    async def echo(payload):
        return payload

    monkeypatch.setenv("CAPWARD_DIR", str(mesh.directory))  # the client finds the CA there
    serving = asyncio.create_task(worker.serve())
    try:
        async with Client() as client, asyncio.timeout(30):
            job = await client.submit("job.tls", {"n": 1})
            assert await job.result() == {"n": 1}
    finally:
        worker.stop()
        await serving


async def test_services_reconnect_over_tls_after_both_servers_restart(mesh, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", mesh.connection.tls_ca)
    services = {name: mesh.pids(name) for name in SERVICES}
    mesh.kill("nats")
    mesh.kill("redis")
    mesh.wait_healthy()
    assert await double(mesh.connection, 5) == 10
    assert {name: mesh.pids(name) for name in SERVICES} == services


async def test_a_wrong_ca_ends_a_worker_that_would_wait_for_an_outage(mesh, other, monkeypatch):
    monkeypatch.setenv("CAPWARD_DIR", str(mesh.directory))
    monkeypatch.setenv("CAPWARD_TLS_CA", other.ca)
    worker = Worker()
    worker.job("job.tls")(lambda payload: payload)
    with pytest.raises(UnavailableError, match=r"NATS is not trusted.*CAPWARD_TLS_CA"):
        await asyncio.wait_for(worker.serve(), 30)


async def test_a_tls_url_never_falls_back_to_plain_text(plain):
    with pytest.raises(UnavailableError, match="does not offer TLS"):
        async with Client(plain.nats_url.replace("nats:", "tls:"), plain.redis_url):
            pass


async def test_a_redis_url_cannot_turn_the_checks_off(mesh, other):
    url = mesh.connection.redis["worker"] + "?ssl_cert_reqs=none&ssl_check_hostname=false"
    async with redis_client.connect(url, ca=other.ca) as redis:
        with pytest.raises(SetupError, match="Redis is not trusted"):
            await redis_client.check_trust(redis)


def test_a_service_that_distrusts_a_server_exits_and_says_why(mesh, other, plain):
    urls = service_urls(mesh, "validator")
    done = capward("run", "validator", CAPWARD_TLS_CA=other.ca, **urls)
    assert done.returncode == 2
    assert "NATS is not trusted" in done.stderr
    del urls["CAPWARD_NATS_URL_FILE"]
    done = capward(
        "run", "registry", CAPWARD_TLS_CA=other.ca, CAPWARD_NATS_URL=plain.nats_url, **urls
    )
    assert done.returncode == 2
    assert "Redis is not trusted" in done.stderr


def test_the_command_takes_its_key_from_a_file_and_checks_the_gateway(mesh, other, tmp_path):
    logins = mesh.connection
    remote = {
        "CAPWARD_URL": logins.api_url,
        "CAPWARD_API_KEY_FILE": saved(tmp_path / "key", logins.api_key),
    }
    assert capward("topic", "list", CAPWARD_TLS_CA=logins.tls_ca, **remote).returncode == 0
    done = capward("topic", "list", CAPWARD_TLS_CA=other.ca, **remote)
    assert done.returncode == 3
    assert "is not trusted" in done.stderr
    done = capward("topic", "list", CAPWARD_TLS_CA=tmp_path / "key", **remote)
    assert done.returncode == 2
    assert "holds no PEM certificate" in done.stderr


def test_import_cordum_takes_its_url_from_a_file(mesh, plain, tmp_path):
    with Redis.from_url(plain.redis_url, protocol=2) as redis:
        redis.set("schema:from/file", '{"type": "object"}')
    env = {"CORDUM_REDIS_URL_FILE": saved(tmp_path / "url", plain.redis_url)}
    done = mesh.cli("import", "cordum", "--dry-run", env=env)
    assert done.returncode == 0, done.stderr
    assert "from/file" in done.stdout


async def test_your_own_certificate_serves_only_the_name_in_it(new_mesh, other, monkeypatch):
    files = ("--tls-cert", other.cert, "--tls-key", other.key, "--tls-ca", other.ca)
    mesh = new_mesh("--name", "localhost", *files)
    logins = mesh.connection
    assert (urlsplit(logins.api_url).hostname, logins.tls_ca) == ("localhost", other.ca)
    assert mesh.http.get("/status").json()["healthy"]
    assert not (mesh.directory / "tls").exists()

    nats, redis = (
        urls["publisher"].replace("localhost", "127.0.0.1") for urls in (logins.nats, logins.redis)
    )
    monkeypatch.setenv("CAPWARD_TLS_CA", other.ca)
    with pytest.raises(UnavailableError, match="mismatch"):
        async with Client(nats, redis):
            pass
    async with redis_client.connect(redis, ca=other.ca) as client:
        with pytest.raises(SetupError, match="mismatch"):
            await redis_client.check_trust(client)


def test_a_certificate_that_clients_would_refuse_is_refused_first(other, tmp_path):
    second = certificates.issue(tmp_path / "second", ["localhost"])
    faults = {
        "mismatch": own(other),
        "unable to get local issuer": own(
            certificates.Files(other.cert, other.key, second.ca), "localhost"
        ),
        "belong together": own(certificates.Files(other.cert, second.key, other.ca), "localhost"),
        "No such file": own(certificates.Files(other.cert, "absent", other.ca), "localhost"),
    }
    for words, exposure in faults.items():
        with pytest.raises(SetupError, match=words):
            exposure.prepare(Folder(tmp_path))


def test_the_ca_outlives_a_restart_and_a_damaged_one_is_not_replaced(tmp_path):
    first = certificates.issue(tmp_path, ["localhost"])
    ca = Path(first.ca).read_text()
    own(certificates.issue(tmp_path, ["mesh.test"]), "mesh.test").prepare(Folder(tmp_path))
    (tmp_path / "ca.key").write_text("damaged")
    with pytest.raises(SetupError, match="is damaged"):
        certificates.issue(tmp_path, ["localhost"])
    assert Path(first.ca).read_text() == ca


def test_generated_certificates_pass_strict_verification(mesh):
    context = tls.client_context(mesh.connection.tls_ca)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    url = f"{mesh.connection.api_url}/api/v1/status"
    assert httpx.get(url, verify=context, trust_env=False).status_code == 401


@pytest.mark.heavy
def test_up_beyond_loopback_needs_tls_or_the_flag(tmp_path):
    (tmp_path / "state.json").write_text("the second fault")
    up = ("up", "--dir", tmp_path, "--host", "0.0.0.0")
    done = capward(*up)
    assert done.returncode == 2
    assert "Add --tls" in done.stderr
    for flag in ("--tls", "--allow-plaintext"):
        assert "state.json is damaged" in capward(*up, flag).stderr


@pytest.mark.heavy
def test_a_gateway_beyond_loopback_needs_tls_or_the_flag(other):
    second_fault = {"CAPWARD_NATS_URL": "nats://127.0.0.1:no-port"}
    done = capward("run", "gateway", CAPWARD_HTTP_HOST="0.0.0.0", **second_fault)
    assert done.returncode == 2
    assert "CAPWARD_ALLOW_PLAINTEXT" in done.stderr

    def check(**variables):
        named = {f"CAPWARD_{name}": value for name, value in variables.items()}
        Settings.from_environment(named).check()

    check(HTTP_HOST=HOST)
    check(HTTP_HOST="0.0.0.0", ALLOW_PLAINTEXT="true")
    check(HTTP_HOST="0.0.0.0", TLS_CERT=other.cert, TLS_KEY_FILE=other.key)
    with pytest.raises(SetupError, match="beyond loopback"):
        check(HTTP_HOST="::", ALLOW_PLAINTEXT="false")
    with pytest.raises(SetupError, match="set both"):
        check(TLS_CERT=other.cert)
    with pytest.raises(SetupError, match=r"not its text$"):
        check(TLS_CERT=other.cert, TLS_KEY=Path(other.key).read_text())


def test_a_secret_file_that_is_missing_is_named(tmp_path):
    with pytest.raises(SetupError, match="NATS_URL_FILE cannot be read"):
        Logins.find("worker", None, {"NATS_URL_FILE": str(tmp_path / "absent")})
