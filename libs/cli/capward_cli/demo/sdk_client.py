"""How the demo uses the mesh: through the stock CAP SDK on the bus, and the HTTP API."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, Final, TypeVar

import nats
from cap.client import submit_job
from cap.pb.cordum.agent.v1 import buspacket_pb2, job_pb2
from cap.runtime import Agent
from nats.aio.client import Client
from nats.errors import Error as NatsError
from redis.asyncio import Redis

from capward.errors import CapwardError
from capward.mesh.connect.logins import with_login
from capward.sdk import with_token
from capward_cli.api import Api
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
        logging.disable()  # the SDK and nats-py would report each refusal that the demo is about
        self._stack.callback(logging.disable, logging.NOTSET)
        self._store = Redis.from_url(self._logins.redis["publisher"])
        await self._stack.enter_async_context(self._store)
        self._bus = await self._listen(self._logins.nats["publisher"], self._outcomes)

    async def _listen(self, url: str, outcomes: dict[str, Any]) -> Client:
        async def on_result(message: Any) -> None:
            result = buspacket_pb2.BusPacket.FromString(message.data).job_result
            outcomes[result.job_id] = result

        bus = await self._stack.enter_async_context(await nats.connect(url))
        await bus.subscribe("sys.job.result", cb=on_result)
        await bus.flush()
        return bus

    async def tenant(self, name: str) -> tuple[Api, dict[str, Any]]:
        """Add one. Return the API with its key, and the outcomes that it hears, as they come."""
        self.api.post("/tenants", {"name": name})
        key = self.api.post("/keys", {"name": name, "role": "publisher", "tenant": name})["key"]
        outcomes: dict[str, Any] = {}
        await self._listen(with_login(self._logins.nats["publisher"], name, key), outcomes)
        return self._stack.enter_context(Api(self._logins.api_url, key)), outcomes

    async def may_log_in(self, name: str, token: str) -> bool:
        url = with_login(self._logins.nats["worker"], name, token)
        try:
            await (await nats.connect(url, allow_reconnect=False, connect_timeout=10)).close()
        except NatsError as error:
            if "authorization violation" not in str(error).lower():
                raise StepFailedError("NATS did not answer a login") from None
            return False
        return True

    async def worker(self, name: str, topic: str, token: str) -> list[str]:
        """Start an SDK Agent. Return the ids of the jobs that it gets, as they come."""
        agent = self._agent(name, self._logins.nats["worker"], self._logins.redis["worker"])
        return await self._start(with_token(agent, token), topic)

    async def impostor(self, name: str, topic: str, login: tuple[str, str]) -> list[str]:
        """As `worker`, but it has no token, and logs in as somebody else."""
        urls = (with_login(by["worker"], *login) for by in (self._logins.nats, self._logins.redis))
        return await self._start(self._agent(name, *urls), topic)

    def _agent(self, name: str, nats_url: str, redis_url: str) -> Any:
        options = {"worker_id": name, "pool": POOL, "heartbeat_interval": 0.2}
        return Agent(nats_url=nats_url, redis_url=redis_url, **options)

    async def _start(self, agent: Any, topic: str) -> list[str]:
        received: list[str] = []

        async def greet(context: Any, payload: Any) -> dict[str, str]:
            received.append(context.job.job_id)
            return {"greeting": f"Hello, {payload['name']}!"}

        async def close() -> None:
            with suppress(NatsError):  # NATS ends the connection of a revoked login
                await agent.close()

        agent.job(topic)(greet)
        await agent.start()
        self._stack.push_async_callback(close)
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
