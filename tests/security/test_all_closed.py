"""TLS, broker identities, worker trust and enforcement, all at once."""

import asyncio
import json

import pytest
from cap.runtime import Agent

from capward import sdk
from capward.client import Client
from capward.worker import Worker


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in ("NATS_URL", "REDIS_URL", "CAPWARD_TLS_CA"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.slow
async def test_both_kinds_of_worker_do_jobs_and_doctor_finds_nothing(
    new_mesh, tmp_path, monkeypatch
):
    mesh = new_mesh("--tls", "--enforce", "--no-shared-worker-login")
    for name in ("ours", "stock"):
        mesh.http.post("/topics", json={"name": f"job.{name}", "pool": name}).raise_for_status()
        done = mesh.cli("worker", "enrol", name, "--topic", f"job.{name}", "--out", tmp_path / name)
        assert done.returncode == 0, done.stderr
    ours = Worker(env_file=tmp_path / "ours" / ".env")
    stock = Agent(**sdk.trust_options(tmp_path / "stock" / ".env"))
    ours.job("job.ours")(lambda payload: {"by": "ours"})
    stock.job("job.stock")(lambda context, payload: {"by": "stock"})
    serving = asyncio.create_task(ours.serve())
    await stock.start()
    monkeypatch.setenv("CAPWARD_DIR", str(mesh.directory))
    try:
        async with Client() as client:
            for name in ("ours", "stock"):
                job = await client.submit(f"job.{name}", {"n": 1})
                assert await job.result(timeout=20) == {"by": name}
    finally:
        serving.cancel()
        await stock.close()

    done = mesh.cli("doctor", "--json")
    left = [check for check in json.loads(done.stdout)["checks"] if check["status"] != "closed"]
    assert (left, done.returncode) == ([], 0)
