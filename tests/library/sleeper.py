"""A worker program. Each run of a job adds a line to the file in RUNS."""

import os
import time

from capward.worker import Worker

worker = Worker(concurrency=4, heartbeat_seconds=0.2)


@worker.job(os.environ["TOPIC"])
def sleep(seconds: float, job):
    with open(os.environ["RUNS"], "a") as runs:
        runs.write(f"{job.id}\n")
    time.sleep(seconds)
    return worker.id


worker.run()
