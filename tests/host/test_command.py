"""The commands as a user runs them: the .pyz on a bare Python, and the example."""

import json
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from capward_cli.local.temporary import own_environment
from capward_cli.main import run
from capward_host.faults import Code
from tests.host.machine import declare, file, service

ROOT = Path(__file__).parents[2]
FLEET = ROOT / "examples/nodes/fleet.yaml"
MANUAL = ROOT / "docs/nodes.md"


@pytest.fixture
def bare(tmp_path, capsys):
    assert run(["node", "build-host", "-o", str(tmp_path / "host.pyz")]) == 0
    capsys.readouterr()
    return sys.executable, "-I", "-S", tmp_path / "host.pyz"


@pytest.mark.heavy
def test_the_pyz_applies_the_manuals_declaration_on_a_bare_python(node, bare):
    given, shown = re.findall(r"```json\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    options = {"host": bare, "cwd": node.home, "env": {}, "input": given.encode()}
    code, _, said = node.cli("apply", "-", **options)
    assert (code, said.split(": ")[:2]) == (1, ["no_parent", "conf-dir"])
    (node.root / "etc").mkdir()
    code, _, said = node.cli("apply", "-", "--identity", "node-2", **options)
    assert (code, said.split(": ")[0]) == (2, "wrong_host")
    code, out, _ = node.cli("apply", "-", "--identity", "node-1", "--json", **options)
    assert (code, json.loads(out) | {"digest": ""}) == (0, json.loads(shown) | {"digest": ""})
    code, out, _ = node.cli("status", **options)
    assert (code, out.splitlines()[0]) == (0, "Applied: serial 3 for node-1.")
    assert "/etc/app/app.conf" in out


@pytest.mark.heavy
def test_the_schema_ships_in_the_pyz_and_the_wheel(bare, tmp_path):
    build = (sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = wheel.read("capward_host/declaration.schema.json")
    assert subprocess.check_output([*bare, "schema"]) == shipped


@pytest.mark.heavy
def test_contents_stay_out_of_output_and_the_store(node):
    secret, node_file = "hunter2", file("f", "/f", "hunter2")
    node.set_units(broken=["app.service"])
    printed = ""
    for data in (
        declare(node_file, service("app")),
        declare(node_file | {"content_base64": secret}),
        declare(node_file)[:-4],
    ):
        for more in ((), ("--json",)):
            code, out, said = node.cli("apply", "-", *more, input=data)
            assert code in (1, 2)
            printed += out + said
            assert "it is broken" not in out
    assert "it is broken" in printed
    assert "\x1b" not in printed
    assert secret not in printed + (node.state / "store").read_text()


@pytest.mark.parametrize(
    ("words", "code"),
    [((), "usage"), (("nothing.json",), "unreadable"), (("-", "--root="), "usage")],
)
def test_bad_usage_is_a_report_too(node, words, code):
    status, out, _ = node.cli("apply", *words, "--json", input=b"", cwd=node.home)
    assert (status, json.loads(out)["faults"][0]["code"], node.state.exists()) == (2, code, False)


def test_the_manual_names_every_code():
    assert [code for code in Code if f"`{code}`" not in MANUAL.read_text()] == []


@pytest.mark.heavy
def test_the_benchmark_runs(capsys):
    assert run(["bench", "--files", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["unchanged_apply_s"] > 0


async def test_the_example_sets_up_a_worker_that_runs_a_job(node, scene, mesh):
    given = node.home / "node-2.json"
    assert mesh.cli("node", "compile", "node-2", "-f", str(FLEET), "-o", str(given)).returncode == 0
    assert node.cli("apply", given, "--identity", "node-2")[0] == 0
    unit = "capward-worker.service"
    assert node.log() == ["daemon-reload", f"enable {unit}", f"start {unit}"]
    tree = node.tree()
    assert "MemoryMax=256M" in tree[f"/etc/systemd/system/{unit}.d/limits.conf"][1]

    # What systemd would do with the unit.
    text = tree[f"/etc/systemd/system/{unit}"][1]
    script = shlex.split(re.search("ExecStart=(.*)", text)[1])[1]
    settings = tree[re.search("EnvironmentFile=(.*)", text)[1]][1]
    scene.put_topic(name="job.greet", pool="edge")
    scene.flags(worker_attestation="enforce")
    token = scene.credential("node-2", allowed_pools=["edge"], allowed_topics=["job.greet"])
    secrets = {
        "CAPWARD_WORKER_TOKEN": token,
        "NATS_URL": scene.logins.nats["worker"],
        "REDIS_URL": scene.logins.redis["worker"],
    }
    environment = own_environment(dict(line.split("=") for line in settings.split()) | secrets)
    with subprocess.Popen([sys.executable, f"{node.root}{script}"], env=environment) as worker:
        try:
            done = mesh.cli("job", "submit", "job.greet", '{"name": "Ada"}', "--wait")
        finally:
            worker.terminate()
    assert json.loads(done.stdout) == {"greeting": "Hello, Ada!"}
    node.applied(host="node-2")
    assert (node.tree(), node.units["running"]) == ({}, [])
