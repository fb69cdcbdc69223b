"""Reading kubeconfigs. Nothing here connects."""

import json
import os

import pytest

from capward.errors import CapwardError
from capward.mesh.kubernetes import kubeconfig
from tests.pods.fakes import write_kubeconfig

SERVER = "https://127.0.0.1:1"
PLUGIN = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh"}
YAML = f"""\
apiVersion: v1
kind: Config
current-context: 2024
contexts:
- name: 2024
  context: {{cluster: no, user: me}}
clusters:
- name: no
  cluster:
    server: {SERVER}/
users:
- name: me
  user:
    token: 0123
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_and_tokens_stay_text_whatever_saved_the_file(tmp_path, encoding):
    (path := tmp_path / "config").write_text(YAML, encoding, newline="\r\n")
    access = kubeconfig.load([path], None)
    assert (access.context, access.server, access.token) == ("2024", SERVER, "0123")
    assert "token" not in repr(access)


def test_the_first_file_wins_and_paths_start_from_it(tmp_path, monkeypatch):
    (folder := tmp_path / "first").mkdir()
    (folder / "token").write_text("from-file\n")
    (folder / "config").write_text("users: [{name: u, user: {tokenFile: token}}]")
    second = write_kubeconfig(tmp_path / "second", SERVER, {"token": "shadowed"})
    paths = (tmp_path / "missing", folder / "config", second)
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    assert kubeconfig.load(kubeconfig.ambient_files(), None).token == "from-file"


@pytest.mark.parametrize(
    ("user", "cluster", "context", "cause"),
    [
        ({}, {}, "prod", "no context 'prod'. It has: test"),
        ({"token": "hunter2\nx"}, {}, "test", "token of user"),
        ({"token": ["hunter2"]}, {}, "test", "token"),
        ({"tokenFile": "nowhere"}, {}, "test", "cannot be read"),
        ({"token": "hunter2", "as": "viewer"}, {}, "test", "`as` is not supported"),
        ({"auth-provider": {"name": "oidc"}}, {}, "test", "auth-provider"),
        ({"client-key-data": "hunter2!"}, {}, "test", "not base64"),
        ({"client-key-data": "aHVudGVyMg=="}, {}, "test", "PEM pair"),
        ({}, {"certificate-authority-data": "aGk="}, "test", "not a PEM"),
        ({}, {"server": ""}, "test", "not a URL"),
        ({}, {"server": "https://me:hunter2@127.0.0.1"}, "test", "not a URL"),
        ({"exec": PLUGIN | {"args": ["-c", "echo hunter2"]}}, {}, "test", "ExecCredential"),
        ({"exec": PLUGIN | {"args": ["-c", "echo hunter2; exit 3"]}}, {}, "test", "exited with 3"),
        ({"exec": PLUGIN | {"command": "./nowhere"}}, {}, "test", "cannot be run"),
    ],
)
def test_a_fault_is_named_without_the_secret(tmp_path, user, cluster, context, cause):
    path = write_kubeconfig(tmp_path / "config", user=user, **{"server": SERVER} | cluster)
    with pytest.raises(CapwardError, match=cause) as raised:
        kubeconfig.load([path], context)
    assert "hunter2" not in str(raised.value)


def test_a_plugin_is_told_of_the_cluster_when_it_asks(tmp_path):
    script = """printenv KUBERNETES_EXEC_INFO >"$0"; echo '{"status": {"token": "t"}}'"""
    plugin = PLUGIN | {"args": ["-c", script, str(tmp_path / "info")], "provideClusterInfo": True}
    path = write_kubeconfig(tmp_path / "config", SERVER, {"exec": plugin})
    assert kubeconfig.load([path], None).token == "t"
    spec = json.loads((tmp_path / "info").read_text())["spec"]
    assert (spec["interactive"], spec["cluster"]["server"]) == (False, SERVER)


def test_a_token_for_another_server_is_not_taken_on_renewal(tmp_path):
    path = write_kubeconfig(tmp_path / "config", SERVER, {"token": "first"})
    access = kubeconfig.load([path], None)
    for server, token in ((SERVER, "second"), ("https://127.0.0.1:2", "foreign")):
        write_kubeconfig(path, server, {"token": token})
        access.renew_token()
        assert access.token == "second"
