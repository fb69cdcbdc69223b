"""`capward demo kubernetes`, which starts a mesh and a control plane of its own."""

import json
import subprocess
import sys

import pytest

from capward_cli import main
from capward_cli.demo import kubernetes
from capward_cli.local import programs
from capward_cli.local.temporary import own_environment
from tests.support.mesh import CAPWARD

CACHE = programs.cache_folder().parent  # read before a fixture moves HOME


@pytest.fixture(autouse=True)
def _cached_nats(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))


@pytest.mark.kubernetes
@pytest.mark.timeout(240)
def test_the_demo_passes_and_leaves_no_file(tmp_path):
    environment = own_environment({"TMPDIR": tmp_path})
    done = subprocess.run(
        [CAPWARD, "demo", "kubernetes"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for shown in ("v1.34.", "SOURCE_NOT_ACCEPTED", "cc_mode", "EVALUATOR_UNAVAILABLE", "passed"):
        assert shown in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.kubernetes
def test_the_demo_exits_1_when_a_pod_lands_elsewhere(monkeypatch, capsys):
    monkeypatch.setattr(kubernetes, "ELIGIBLE", "us-1")
    assert main.run(["demo", "kubernetes", "--json"]) == 1
    told = json.loads(capsys.readouterr().out)
    assert [step["ok"] for step in told["steps"]] == [True, True, False]
    assert "is on eu-1, not on us-1" in told["steps"][-1]["step"]


def test_the_demo_says_which_program_is_missing(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert main.run(["demo", "kubernetes"]) == 2
    assert "cannot find etcd" in capsys.readouterr().err
