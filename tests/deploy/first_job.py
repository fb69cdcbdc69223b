"""One job through a mesh, with the stock SDK on both ends."""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack

import nats
from cap.client import submit_job
from cap.pb.cordum.agent.v1 import buspacket_pb2, job_pb2
from cap.runtime import Agent
from redis.asyncio import Redis

from capward.mesh.protocol import payloads, subjects
from tests.support.mesh import api_client

TOPIC = "job.deploy.double"


async def double(logins, number, outcomes=subjects.RESULT):
    """Have a worker double the number, and return the output that the publisher reads."""
    with api_client(logins.api_url, logins.api_key, logins.tls_ca) as http:
        http.post("/topics", json={"name": TOPIC, "pool": "deploy"}).raise_for_status()
    job_id = uuid.uuid4().hex
    agent = Agent(
        nats_url=logins.nats["worker"],
        redis_url=logins.redis["worker"],
        sender_id=f"doubler-{job_id}",
        pool="deploy",
        heartbeat_interval=0.1,
    )

    @agent.job(TOPIC)
    async def work(_, data):
        return {"number": 2 * data["number"]}

    async with AsyncExitStack() as stack, asyncio.timeout(30):
        await agent.start()
        stack.push_async_callback(agent.close)
        bus = await stack.enter_async_context(await nats.connect(logins.nats["publisher"]))
        store = await stack.enter_async_context(Redis.from_url(logins.redis["publisher"]))
        results = await bus.subscribe(outcomes)
        key = payloads.CONTEXT + job_id
        await store.set(key, json.dumps({"number": number}))
        request = job_pb2.JobRequest(job_id=job_id, topic=TOPIC, context_ptr=payloads.pointer(key))
        await submit_job(bus, request, job_id, "deploy-test")
        async for message in results.messages:
            result = buspacket_pb2.BusPacket.FromString(message.data).job_result
            if result.job_id == job_id:
                break
        assert result.status == job_pb2.JOB_STATUS_SUCCEEDED, result
        return json.loads(await store.get(payloads.key_of(result.result_ptr)))["number"]
