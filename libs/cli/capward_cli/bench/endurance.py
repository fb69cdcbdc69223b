"""What builds up: jobs that wait for no worker, and memory under steady load."""

import asyncio
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, Final

from redis import Redis

from capward.client import Client
from capward.errors import UnavailableError
from capward.mesh.base import tasks
from capward.mesh.connect.connection_file import ConnectionFile
from capward_cli import output
from capward_cli.api import Api
from capward_cli.bench import measure
from capward_cli.bench.processes import STOCK_TOPIC, TOPIC
from capward_cli.local import temporary

STEADY_RATE: Final = 1000  # jobs a second
RETENTION_SECONDS: Final = 30
EVIDENCE_BYTES: Final = 128 * 2**20  # small, so that the log is archived several times


async def _pile_up(logins: ConnectionFile, count: int) -> None:
    async with Client(logins.nats["publisher"], logins.redis["publisher"]) as client:
        for start in range(0, count, 5000):
            numbers = range(start, min(count, start + 5000))
            await client.submit_many(STOCK_TOPIC, map(measure.payload, numbers))
    with Api(logins.api_url, logins.api_key) as api:
        if api.get(f"/topics/{STOCK_TOPIC}").get("waiting_jobs") != count:
            raise UnavailableError("not all of the jobs are waiting")


def with_waiting(count: int, jobs: int, rounds: int) -> dict[str, Any]:
    """Two meshes take turns. In one of them `count` jobs wait on a topic without workers."""
    with ExitStack() as stack:
        meshes = [stack.enter_context(temporary.temporary_mesh("--enforce")) for _ in range(2)]
        for logins in meshes:
            measure.BenchProcess(stack, "worker", measure.enrol(logins))
        tasks.run(_pile_up(meshes[1], count))
        sizes = (2 * measure.CHUNK, *[jobs] * rounds)  # the first warms up
        turns = [
            [tasks.run(measure.mesh_rate(logins, size)) for logins in meshes] for size in sizes
        ]
    free, burdened = map(median, zip(*turns[1:], strict=True))
    return {
        "waiting": count,
        "jobs_per_second_without": round(free),
        "jobs_per_second_with": round(burdened),
        "share_kept": round(burdened / free, 2),
    }


async def _steady(logins: ConnectionFile, store: Redis, minutes: int) -> list[dict[str, Any]]:
    samples, started = [], time.monotonic()
    async with Client(logins.nats["publisher"], logins.redis["publisher"]) as client:
        for second in range(1, 60 * minutes + 1):
            await measure.job_rate(client, TOPIC, STEADY_RATE)
            await asyncio.sleep(started + second - time.monotonic())
            if second % 60 == 0:
                sizes = {
                    name: round(measure.megabytes(pid)) for name, (pid,) in logins.pids.items()
                }
                samples.append({"minute": second // 60, "redis_keys": store.dbsize()} | sizes)
                output.note(f"minute {second // 60} of {minutes}")
    return samples


def soak(minutes: int) -> list[dict[str, Any]]:
    """Each minute, the keys in Redis and every process's resident megabytes."""
    settings = {
        "CAPWARD_RETENTION_SECONDS": str(RETENTION_SECONDS),
        "CAPWARD_EVIDENCE_BYTES": str(EVIDENCE_BYTES),
    }
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="capward-")))
        logins = stack.enter_context(temporary.mesh_in(folder, "--enforce", env=settings))
        measure.BenchProcess(stack, "worker", measure.enrol(logins))
        own = measure.dispatcher_logins(folder)
        store = stack.enter_context(Redis.from_url(own["CAPWARD_REDIS_URL"]))
        return tasks.run(_steady(logins, store, minutes))
