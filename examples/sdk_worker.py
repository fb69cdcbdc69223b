"""A stock CAP SDK worker that passes attestation.

capward topic add job.greet
eval "$(capward env --role worker)"
CAPWARD_WORKER_TOKEN=$(capward credential create greeter-1 --topic job.greet) python sdk_worker.py
"""

import asyncio

from cap.runtime import Agent

from capward.sdk import with_token

agent = with_token(Agent(worker_id="greeter-1", heartbeat_interval=1))


@agent.job("job.greet")
async def greet(context, payload):
    return {"greeting": f"Hello, {payload['name']}!"}


if __name__ == "__main__":
    asyncio.run(agent.run())
