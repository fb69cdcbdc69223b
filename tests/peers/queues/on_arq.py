"""arq."""

import asyncio
import os
import sys

import load
import uvloop
from arq import create_pool
from arq.connections import RedisSettings
from arq.jobs import deserialize_result
from arq.worker import Worker

SETTINGS = RedisSettings.from_dsn(load.URL)


async def echo(_, payload):
    return load.echo(payload)


async def work():
    jobs = int(os.environ["PEER_SLOTS"])
    await Worker(
        [echo], redis_settings=SETTINGS, max_jobs=jobs, poll_delay=0.001, keep_result=86400
    ).main()


async def main():
    pool = await create_pool(SETTINGS)

    async def result(job, pause):
        while (data := await pool.get(f"arq:result:{job.job_id}")) is None:
            await asyncio.sleep(pause)
        return deserialize_result(data).result

    await load.measure(lambda payload: pool.enqueue_job("echo", payload), result)


if __name__ == "__main__":
    uvloop.run(work() if sys.argv[1] == "work" else main())
