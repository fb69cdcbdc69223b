import asyncio
import logging

import pytest
from cap.runtime import Agent

from capward import sdk
from capward.worker import Worker
from tests.adoption.conftest import cli
from tests.support.actors import unique

__all__ = ["cli"]


@pytest.fixture
def enrol(scene, cli, tmp_path, monkeypatch):
    """Run `capward worker enrol` for the scene's topic, and return the id and the .env."""
    for name in ("NATS_URL", "REDIS_URL"):
        monkeypatch.delenv(name, raising=False)

    def run(name=None, *more):
        name = name or unique("enrolled")
        cli("worker", "enrol", name, "--topic", scene.topic, "--out", tmp_path / name, *more)
        return name, tmp_path / name / ".env"

    return run


@pytest.fixture
def start(scene):
    """Start an enrolled worker of either kind. It answers each job with its kind."""

    async def run(kind, env_file, **changes):
        if kind == "ours":
            worker = Worker(env_file=env_file, heartbeat_seconds=0.2)
            worker.job(scene.topic)(lambda payload: {"by": kind})
            scene.stack.callback(asyncio.create_task(worker.serve()).cancel)
            return worker
        options = {"heartbeat_interval": 0.2, "logger": logging.getLogger("stock")}
        agent = Agent(**sdk.trust_options(env_file) | options | changes)
        agent.job(scene.topic)(lambda context, payload: {"by": kind})
        await agent.start()
        scene.stack.push_async_callback(agent.close)
        return agent

    return run
