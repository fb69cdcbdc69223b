"""`capward demo`, which starts a mesh of its own."""

import json
import subprocess

import pytest

from capward_cli import main
from capward_cli.demo import jobs
from capward_cli.local.temporary import own_environment
from tests.support.mesh import CAPWARD


@pytest.mark.heavy
def test_the_demo_passes_and_leaves_no_file(tmp_path):
    environment = own_environment({"TMPDIR": tmp_path})
    done = subprocess.run(
        [CAPWARD, "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for shown in ("schema_validation_failed", "unknown_topic", "topic_disabled", "worker_revoked"):
        assert shown in done.stdout
    assert "globex cannot read, list, cancel or hear" in done.stdout
    assert "steps passed" in done.stdout
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_demo_exits_1_at_the_first_step_that_fails(monkeypatch, capsys):
    monkeypatch.setattr(jobs, "GREETED", ("SUCCEEDED", "", {"greeting": "Goodbye"}))
    assert main.run(["demo", "--json"]) == 1
    told = json.loads(capsys.readouterr().out)
    assert (told["ok"], [step["ok"] for step in told["steps"]]) == (False, [True, False])
    assert "Goodbye" in told["steps"][-1]["step"]
