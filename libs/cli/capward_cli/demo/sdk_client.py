"""How the demo uses the mesh: through the stock CAP SDK on the bus, and the HTTP API."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, Final, TypeVar

import nats
from cap.client import submit_job
from cap.pb.cordum.agent.v1 import buspacket_pb2, job_pb2
from cap.runtime import Agent
from redis.asyncio import Redis

from capward.errors import CapwardError
from capward.sdk import with_token
from capward_cli.local.temporary import Mesh

T = TypeVar("T")

WAIT_SECONDS: Final = 10.0
POOL: Final = "demo"


class StepFailedError(CapwardError):
    pass


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise StepFailedError(f"{what} is {found!r}, not {wanted!r}")


async def until(what: str, look: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + WAIT_SECONDS
    while not (found := await asyncio.to_thread(look)):
        if time.monotonic() > deadline:
            raise StepFailedError(f"after {WAIT_SECONDS:.0f} s, still waiting until {what}")
        await asyncio.sleep(0.02)
    return found


class SdkClient:
    def __init__(self, mesh: Mesh, stack: AsyncExitStack) -> None:
        self.api = mesh.api
        self._logins = mesh.logins
        self._stack = stack
        self._outcomes: dict[str, Any] = {}

    async def open(self) -> None:
        enter = self._stack.enter_async_context
        self._bus = await enter(await nats.connect(self._logins.nats["publisher"]))
        self._store = await enter(Redis.from_url(self._logins.redis["publisher"]))
        await self._bus.subscribe("sys.job.result", cb=self._on_result)

    async def _on_result(self, message: Any) -> None:
        result = buspacket_pb2.BusPacket.FromString(message.data).job_result
        self._outcomes[result.job_id] = result

    async def worker(self, name: str, topic: str, token: str = "") -> list[str]:
        """Start an SDK Agent. Return the ids of the jobs that it gets, as they come."""
        log = logging.getLogger("capward.demo.agent")
        log.disabled = True
        agent = Agent(
            nats_url=self._logins.nats["worker"],
            redis_url=self._logins.redis["worker"],
            worker_id=name,
            pool=POOL,
            heartbeat_interval=0.2,
            logger=log,
        )
        received: list[str] = []

        async def greet(context: Any, payload: Any) -> dict[str, str]:
            received.append(context.job.job_id)
            return {"greeting": f"Hello, {payload['name']}!"}

        agent.job(topic)(greet)
        await (with_token(agent, token) if token else agent).start()
        self._stack.push_async_callback(agent.close)
        return received

    async def publish(self, topic: str, payload: object) -> str:
        job_id = f"demo-{uuid.uuid4().hex[:8]}"
        await self._store.set(f"ctx:{job_id}", json.dumps(payload))
        pointer = f"redis://ctx:{job_id}"
        request = job_pb2.JobRequest(job_id=job_id, topic=topic, context_ptr=pointer)
        await submit_job(self._bus, request, job_id, "demo-publisher")
        return job_id

    async def outcome(self, job_id: str) -> tuple[str, str, Any]:
        """Its state, error code and output, as a stock client sees them."""
        result = await until(f"job {job_id} ends", lambda: self._outcomes.get(job_id))
        key = result.result_ptr.removeprefix("redis://")
        data = key and await self._store.get(key)
        state = job_pb2.JobStatus.Name(result.status).removeprefix("JOB_STATUS_")
        return state, result.error_code, json.loads(data) if data else None

    async def standing(self, name: str, wanted: str) -> str:
        """Wait until the worker has this standing, and return the reason."""

        def look() -> Any:
            found = self.api.find(f"/workers/{name}", {"refused": wanted == "refused"})
            return found if found and found["standing"] == wanted else None

        return str((await until(f"{name} is {wanted}", look))["reason"])

    async def expect_waiting(self, job_id: str) -> None:
        """Check that the job waits for want of a worker, and keeps doing so."""
        await until(f"job {job_id} is stored", lambda: self.api.find(f"/jobs/{job_id}"))
        await asyncio.sleep(0.6)  # three heartbeats
        job = self.api.get(f"/jobs/{job_id}")
        found = (job["state"], job["attempts"], job.get("waiting", {}).get("code"))
        expect(found, ("PENDING", 0, "no_workers"), "the job")
