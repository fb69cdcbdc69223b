"""The harness's worker. It writes down each job that it gets, and each time that it stalls."""

import asyncio
import os
import sys
import time

import msgspec

from capward.worker import Worker
from tests.faults.history import Delivery, Harm

COMMON, PRIVATE, LONG = TOPICS = ("job.common", "job.private", "job.long")
POOL = "faults"
HEARTBEAT_SECONDS = 0.3
STALL_SECONDS = 1.0  # a worker that a busy machine stops for this long is not healthy


async def serve(worker_id, diary, **logins):
    """It offers to take every topic: only its credential keeps any from it."""
    worker = Worker(
        worker_id, pool=POOL, concurrency=32, heartbeat_seconds=HEARTBEAT_SECONDS, **logins
    )
    with open(diary, "ab", buffering=0) as file:

        def note(entry):
            file.write(msgspec.json.encode([type(entry).__name__, entry]) + b"\n")

        async def handle(payload, job):
            nonce = job._attempt_id.rpartition(".")[2]
            note(Delivery(job.id, job.topic, worker_id, nonce, payload, time.time()))
            await asyncio.sleep(payload["seconds"])
            return payload["n"]

        for topic in TOPICS:
            worker.job(topic)(handle)
        serving = asyncio.create_task(worker.serve())
        try:
            while not serving.done():
                before = time.time()
                await asyncio.wait([serving], timeout=STALL_SECONDS / 4)
                if time.time() - before > STALL_SECONDS:
                    note(Harm(worker_id, before, time.time(), "stall"))
            serving.result()
        finally:
            serving.cancel()
            await asyncio.wait([serving])


def read_diary(diary, history):
    for line in diary.read_bytes().splitlines():
        kind, fields = msgspec.json.decode(line)
        if kind == "Harm":
            history.harms.append(Harm(**fields))
        else:
            history.deliveries.append(Delivery(**fields))


async def _main(worker_id, diary):
    """Ends with the harness, whose end closes our standard input."""
    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 0)
    await serve(worker_id, diary)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
