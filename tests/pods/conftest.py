import json
import os
import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from capward_cli.main import run
from tests.pods.control_plane import ControlPlane, Namespace, write_certificate
from tests.pods.fakes import Server


@pytest.fixture(autouse=True)
def no_ambient_access(monkeypatch, tmp_path):
    """Keeps these tests from any cluster or mesh of the person who runs them."""
    for name in list(os.environ):
        if name.startswith(("KUBERNETES_", "CAPWARD_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "ambient"))
    monkeypatch.setenv("CAPWARD_DIR", str(tmp_path / "no-mesh"))


@pytest.fixture
def serve():
    with ExitStack() as servers:

        def start(respond, tls=None):
            server = Server(respond, tls)
            servers.callback(server.close)
            return server

        yield start


@pytest.fixture
def tls(tmp_path):
    """For `serve`. A kubeconfig in `tmp_path` trusts it with the authority `server.crt`."""
    write_certificate(tmp_path, "server")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    return context


@pytest.fixture
def pods(capsys):
    """Runs `capward pods ...` in this process. With --json, `json` is the last line."""

    def command(*arguments):
        code = run(["pods", *map(str, arguments)])
        out, err = capsys.readouterr()
        report = json.loads(out.splitlines()[-1]) if "--json" in arguments else None
        return SimpleNamespace(code=code, out=out, err=err, json=report)

    return command


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as servers:
        yield servers.start()


@pytest.fixture
def space(plane):
    return Namespace(plane)
