"""`capward kube`, the shipped manifests, and the service's settings. Nothing here connects."""

import base64
import shlex
import stat
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from capward_cli.local import certificates
from capward_cli.local.temporary import own_environment
from tests.support.mesh import CAPWARD

SHIPPED = Path(__file__).parents[2] / "deploy" / "kubernetes"
RENDER = ("render", "--mesh-url", "https://mesh.example")


@pytest.mark.parametrize("name", ["capward.yaml", "tenant.yaml"])
@pytest.mark.heavy
def test_a_shipped_file_is_what_the_command_in_its_first_line_prints(kube, name):
    command, _, text = (SHIPPED / name).read_text().split("\n", 2)
    arguments = shlex.split(command.removeprefix("# capward kube "))
    assert kube(*arguments).out == text, f"write {name} again with `{command[2:]}`"
    assert list(YAML(typ="safe").load_all(text)) == kube(*arguments, "--json").items
    assert '"Secret"' not in text


def test_rendering_again_keeps_the_ca_and_restarts_the_pods(kube, tmp_path):
    def render():
        items = kube(*RENDER, "--certificates", tmp_path / "tls", "--json").items
        stamps = [e["spec"]["template"]["metadata"] for e in items if e["kind"] == "Deployment"]
        return items[-1]["webhooks"][0]["clientConfig"]["caBundle"], stamps, items

    (first, before, _), (second, after, items) = render(), render()
    assert first == second == base64.b64encode((tmp_path / "tls/ca.pem").read_bytes()).decode()
    assert all(old != new for old, new in zip(before, after, strict=True))
    assert base64.b64encode((tmp_path / "tls/ca.key").read_bytes()).decode() not in str(items)
    assert {stat.S_IMODE(key.stat().st_mode) for key in tmp_path.glob("tls/*.key")} == {0o600}


def test_a_meshs_certificate_is_not_overwritten(kube, tmp_path):
    before = Path(certificates.issue(tmp_path, ["localhost"]).cert).read_text()
    result = kube(*RENDER, "--certificates", tmp_path)
    assert (result.code, "another server's" in result.err) == (2, True)
    assert (tmp_path / "server.pem").read_text() == before
    assert kube(*RENDER, "--certificates", tmp_path / "ca.pem").code == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("render", "--mesh-url", "https://me:hunter2@mesh.example"), "not a URL"),
        ((*RENDER, "--image", "a b"), "image"),
        ((*RENDER, "--scheduler-image", ""), "image"),
        ((*RENDER, "--home", "Home"), "not a Kubernetes name"),
        (("tenant", "kube-system", "--policy", "p"), "Kubernetes' own"),
        (("tenant", "capward", "--policy", "p"), "where capward runs"),
        (("tenant", "a", "--policy", ""), "label's value"),
        (("tenant", "a", "--policy", "p" * 64), "label's value"),
        (("tenant", "a", "--policy", "p", "--user", "a\nb"), "not the name of a user"),
    ],
)
def test_bad_input_is_named_and_prints_no_manifest(kube, arguments, cause):
    result = kube(*arguments)
    assert (result.code, result.out) == (2, "")
    assert cause in result.err
    assert "hunter2" not in result.err


def test_names_stay_text(kube):
    out = kube("tenant", "123", "--policy", "no", "--group", 'é: "x" #').out
    namespace, _, binding = YAML(typ="safe").load_all(out)
    assert namespace["metadata"]["name"] == "123"
    assert binding["subjects"][0]["name"] == 'é: "x" #'
    assert 'capward/policy: "no"' in out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"CAPWARD_TLS_CERT": ""}, "set CAPWARD_TLS_CERT"),
        ({"CAPWARD_SCHEDULER_CA": ""}, "set CAPWARD_SCHEDULER_CA"),
        ({"CAPWARD_SCHEDULER_CA": "server.key"}, "not a readable PEM certificate"),
        ({"CAPWARD_KUBE_CONTEXT": ""}, "set both"),
        ({"CAPWARD_KUBE_CONTEXT": "", "CAPWARD_KUBECONFIG": ""}, "outside a Pod"),
        ({"CAPWARD_WEBHOOK_PORT": "65536"}, "WEBHOOK_PORT is not valid: Expected `int` <= 65535"),
        ({"CAPWARD_EXTENDER_PORT": "0"}, "EXTENDER_PORT is not a port"),
        ({"CAPWARD_HEALTH_PORT": "8443"}, "must differ"),
        ({"CAPWARD_API_KEY": ""}, "without CAPWARD_API_KEY"),
        ({}, "missing"),
    ],
)
@pytest.mark.heavy
def test_the_service_does_not_start_with_a_wrong_setting(tmp_path, change, cause):
    files = certificates.issue(tmp_path, ["localhost"])
    given = {"CAPWARD_TLS_CERT": files.cert, "CAPWARD_TLS_KEY": files.key}
    given |= {"CAPWARD_SCHEDULER_CA": files.ca, "CAPWARD_API_KEY": "hunter2"}
    given |= {"CAPWARD_URL": "https://mesh.example", "CAPWARD_KUBE_CONTEXT": "test"}
    environment = own_environment(given | {"CAPWARD_KUBECONFIG": "missing"} | change)
    done = subprocess.run(
        [CAPWARD, "run", "kube"], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert "hunter2" not in done.stderr
