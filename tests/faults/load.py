"""A light, steady stream of jobs by each way in, and of registry changes.

Nothing waits for what came before it, so a request that hangs delays no other.
"""

import asyncio
import itertools
import json
import random
import time
from contextlib import suppress

from nats.errors import Error as NatsError

from capward.errors import CapwardError, JobFailedError, RefusedError, UnavailableError
from tests.faults.admin import PATIENCE_SECONDS
from tests.faults.history import Ending, Submission
from tests.faults.worker import COMMON, LONG, PRIVATE
from tests.support.actors import packet

SCHEMA = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}
TOPIC_TERMS = {
    COMMON: {"max_retries": 20, "timeout_seconds": 30},
    PRIVATE: {"max_retries": 20, "timeout_seconds": 30},
    LONG: {"max_retries": 0, "timeout_seconds": 20},  # so one wrong verdict fails the job
}
INVALID_SHARE = 0.1
MEDDLED_SHARE = 0.1  # each of: cancelled, submitted again, and overwritten after submission


class Load:
    def __init__(self, client, connection, admin, history, spawn):
        self._client = client
        self._connection = connection
        self._admin = admin
        self._history = history
        self._spawn = spawn
        self._numbers = itertools.count(1)
        self._streams = []
        self.open = set()  # what has begun and is not over

    async def register(self, policy):
        await self._admin.insist("POST", "/schemas", json={"id": "faults/job", "schema": SCHEMA})
        for name, terms in TOPIC_TERMS.items():
            if policy and name == COMMON:
                terms = terms | {"placement_policy": policy}
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not await self._admin.put_topic(name, input_schema_id="faults/job", **terms):
                    await asyncio.sleep(0.2)

    def start(self, rate):
        shares = {self._client_job: 0.5, self._long_job: 0.1, self._http_job: 0.2}
        shares |= {self._bus_job: 0.2, self._change: 0.15}
        for action, share in shares.items():
            self._streams.append(self._spawn(self._repeat(action, share * rate)))

    def stop(self):
        for stream in self._streams:
            stream.cancel()

    async def _repeat(self, action, rate):
        seeds = random.Random(f"{self._history.seed} {action.__name__}")
        while True:
            task = self._spawn(action(random.Random(seeds.random())))
            self.open.add(task)
            task.add_done_callback(self.open.discard)
            await asyncio.sleep(seeds.uniform(0, 2 / rate))

    def _draw(self, way, dice, topic="", seconds=0.05):
        number = next(self._numbers)
        payload = {"n": number, "seconds": round(dice.uniform(0, seconds), 3)}
        if dice.random() < INVALID_SHARE:
            payload["n"] = str(number)
        topic = topic or dice.choice([COMMON, COMMON, COMMON, PRIVATE])
        job_id = "" if way == "http" else f"{way}-{number}"
        self._history.submissions.append(Submission(way, topic, payload, time.time(), job_id))
        return self._history.submissions[-1]

    async def _change(self, dice):
        await self._admin.change_a_topic(remove=dice.random() < 0.45)

    async def _long_job(self, dice):
        await self._by_client(self._draw("client", dice, LONG, 5))

    async def _client_job(self, dice):
        new, roll = self._draw("client", dice), dice.random()
        if await self._by_client(new, cancel=roll < MEDDLED_SHARE) and roll > 1 - MEDDLED_SHARE:
            with suppress(CapwardError):
                await self._client.submit(new.topic, new.payload, job_id=new.job)

    async def _by_client(self, new, cancel=False):
        try:
            job = await self._client.submit(new.topic, new.payload, job_id=new.job)
        except RefusedError as error:
            new.refusal = error.code
            return False
        except UnavailableError:
            return False
        new.acknowledged = time.time()
        if cancel:
            with suppress(CapwardError):
                await job.cancel()
        try:
            result = await job.result()
            state = "SUCCEEDED" if result == new.payload["n"] else f"the wrong result {result}"
        except JobFailedError as error:
            state = error.state
        except CapwardError as error:
            state = f"the error {error}"
        self._history.endings.append(Ending(job.id, "client", state, time.time()))
        return True

    async def _http_job(self, dice):
        new = self._draw("http", dice)
        body = {"topic": new.topic, "payload": new.payload}
        if (answer := await self._admin.call("POST", "/jobs", json=body)) is None:
            return
        new.job = answer.json().get("job_id", "")
        if answer.is_success:
            new.acknowledged = time.time()
        else:
            new.refusal = answer.json()["code"]

    async def _bus_job(self, dice):
        """As a stock CAP publisher does it. Nothing acknowledges these."""
        new, connection = self._draw("bus", dice), self._connection
        key = f"ctx:{new.job}"
        request = {"job_id": new.job, "topic": new.topic, "context_ptr": f"redis://{key}"}
        await connection.stored(lambda: connection.redis.set(key, json.dumps(new.payload)))
        with suppress(NatsError):
            await connection.nats.publish("sys.job.submit", packet("faults", job_request=request))
        if dice.random() < MEDDLED_SHARE:
            await asyncio.sleep(dice.uniform(0, 0.02))
            await connection.stored(
                lambda: connection.redis.set(key, '{"n": "swapped", "seconds": 0}')
            )
