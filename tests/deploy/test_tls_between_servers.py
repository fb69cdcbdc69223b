"""`deploy render --tls`: NATS routes, Redis replication and Sentinels, on real servers."""

import asyncio
import json
import socket
import ssl

import pytest
from redis import Redis, exceptions

from capward.mesh.connect import tls
from capward_cli import main
from capward_cli.local import certificates
from capward_cli.local.ports import LOOPBACK
from tests.deploy.first_job import double
from tests.support.cluster import SETTLE_SECONDS, Cluster
from tests.support.mesh import until


def route_greeting(files, port, *, as_peer):
    context = tls.client_context(str(files / "ca.pem"))
    if as_peer:
        context.load_cert_chain(files / "server.pem", files / "server.key")
    with (
        socket.create_connection((LOOPBACK, port), 15) as plain,
        context.wrap_socket(plain, server_hostname=LOOPBACK, suppress_ragged_eofs=False) as link,
    ):
        return link.recv(4)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.timeout(300)
async def test_a_closed_cluster_speaks_only_tls_and_fails_over(tmp_path, monkeypatch):
    with Cluster(tmp_path, redises=3, render=["--tls"]) as cluster:
        for node in cluster.nodes:
            config = json.loads((tmp_path / f"secrets/nats/{node.name}.conf").read_text())
            port = int(config["cluster"]["listen"].rpartition(":")[2])
            assert route_greeting(tmp_path / "tls", port, as_peer=True).startswith(b"INFO")
            with pytest.raises((ssl.SSLError, ConnectionError)):
                route_greeting(tmp_path / "tls", port, as_peer=False)
        for server in (*cluster.redises, *cluster.sentinels):
            plain = Redis.from_url(f"redis://{LOOPBACK}:{server.port}", protocol=2)
            with plain, pytest.raises(exceptions.ConnectionError) as refusal:
                plain.ping()
            assert not isinstance(refusal.value, exceptions.AuthenticationError)

        monkeypatch.setenv("SSL_CERT_FILE", cluster.connection.tls_ca)
        assert await double(cluster.connection, 2) == 4
        (first := cluster.primary()).kill()
        await asyncio.to_thread(until, lambda: cluster.primary() is not first, SETTLE_SECONDS)
        first.start()
        await asyncio.to_thread(cluster.wait_healthy)
        assert await double(cluster.connection, 3) == 6


def test_your_own_certificate_reaches_every_server_and_needs_its_ca(tmp_path, capsys):
    own = certificates.issue(tmp_path / "own", ["a", "b", "c"], peers=True)
    render = ["deploy", "render", "--dir", str(tmp_path / "mesh"), "--nats", "a:1,b:1,c:1"]
    render += ["--redis", "a:2,b:2", "--sentinels", "a:3,b:3,c:3", "--tenant-accounts", "1"]
    render += ["--tls-cert", own.cert, "--tls-key", own.key]
    assert main.run(render) == 2
    assert "needs --tls-ca" in capsys.readouterr().err
    assert not (tmp_path / "mesh").exists()

    assert main.run([*render, "--tls-ca", own.ca, "--json"]) == 0
    servers = json.loads(capsys.readouterr().out)["servers"]
    assert len(servers) == 8
    for name, command in servers.items():
        assert own.cert in command
        assert name.startswith("nats") or "--tls-replication yes" in " ".join(command)
    routes = json.loads((tmp_path / "mesh/secrets/nats/nats-2.conf").read_text())["cluster"]
    assert routes["tls"] == {"cert_file": own.cert, "key_file": own.key, "ca_file": own.ca}
    settings = (tmp_path / "mesh/secrets/payloads/settings.env").read_text()
    for part in ("=tls://", "=rediss+sentinel://", f"CAPWARD_TLS_KEY={own.key}", own.ca):
        assert part in settings
