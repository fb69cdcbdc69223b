"""A light, steady stream of jobs by each way in, and of registry changes.

Nothing waits for what came before it, so a request that hangs delays no other. Up to three tenants
submit at about the same moment, with the same job id and idempotency key.
"""

import asyncio
import itertools
import random
import time
from contextlib import suppress
from typing import NamedTuple

from nats.errors import Error as NatsError

from capward.errors import CapwardError, JobFailedError, RefusedError, UnavailableError
from capward.mesh.protocol.limits import INLINE_BYTES
from tests.faults.admin import PATIENCE_SECONDS
from tests.faults.history import Ending, Submission
from tests.faults.tenants import Tenant
from tests.faults.worker import COMMON, LONG, PRIVATE, STOCK, without_filler
from tests.support.actors import packet

SCHEMA = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}
TOPIC_TERMS = {
    COMMON: {"max_retries": 20, "timeout_seconds": 30},
    PRIVATE: {"max_retries": 20, "timeout_seconds": 30},
    LONG: {"max_retries": 0, "timeout_seconds": 20},  # so one wrong verdict fails the job
    STOCK: {"timeout_seconds": 30},  # with the default retries
}
INVALID_SHARE = 0.1
LARGE_SHARE = 0.1  # of payloads, and so of results, which do not travel inline
MEDDLED_SHARE = 0.1  # each of: cancelled, submitted again, and overwritten after submission
AT_ONCE = (1, 2, 3)  # tenants that use one id


class Order(NamedTuple):
    tenant: Tenant
    job_id: str
    key: str
    payload: dict
    record: Submission

    @property
    def labels(self):
        return {"tenant": self.tenant.name}


class Load:
    def __init__(self, tenants, admin, history, spawn):
        self._tenants = tenants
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
        shares = {self._client_jobs: 0.4, self._long_jobs: 0.1, self._http_jobs: 0.25}
        shares |= {self._bus_jobs: 0.25, self._change: 0.3}
        for action, share in shares.items():
            each = share * rate * len(AT_ONCE) / sum(AT_ONCE)
            self._streams.append(self._spawn(self._repeat(action, each)))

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

    async def _together(self, way, submit, dice, topic="", seconds=0.05):
        number = next(self._numbers)
        topic = topic or dice.choice([COMMON, COMMON, COMMON, PRIVATE, STOCK])
        job_id = "" if way == "http" else f"{way}-{number}"
        key = f"order-{number}" if way == "http" or dice.random() < 0.5 else ""

        async def one(tenant, dice):
            await asyncio.sleep(dice.uniform(0, 0.02))
            payload = {"n": number, "tenant": tenant.name}
            payload["seconds"] = round(dice.uniform(0, seconds), 3)
            if dice.random() < INVALID_SHARE:
                payload["n"] = str(number)
            if dice.random() < LARGE_SHARE:
                payload["filler"] = tenant.name * (2 * INLINE_BYTES // len(tenant.name))
            name = job_id and tenant.job_name(job_id)
            record = Submission(way, topic, without_filler(payload), time.time(), name)
            self._history.submissions.append(record)
            await submit(Order(tenant, job_id, key, payload, record), dice)

        chosen = dice.sample(self._tenants, dice.choice(AT_ONCE))
        await asyncio.gather(*(one(each, random.Random(dice.random())) for each in chosen))

    async def _change(self, dice):
        await self._admin.change_a_topic(remove=dice.random() < 0.45)

    async def _long_jobs(self, dice):
        await self._together("client", self._by_client, dice, LONG, 3)

    async def _client_jobs(self, dice):
        await self._together("client", self._by_client, dice)

    async def _http_jobs(self, dice):
        await self._together("http", self._by_http, dice)

    async def _bus_jobs(self, dice):
        await self._together("bus", self._by_bus, dice)

    async def _by_client(self, order, dice):
        tenant, record, roll = order.tenant, order.record, dice.random()

        def submit():
            options = {"job_id": order.job_id, "idempotency_key": order.key, "labels": order.labels}
            return tenant.client.submit(record.topic, order.payload, **options)

        try:
            job = await submit()
        except RefusedError as error:
            record.refusal = error.code
            return
        except UnavailableError:
            return
        record.acknowledged = time.time()
        if roll < MEDDLED_SHARE and record.topic != LONG:
            with suppress(CapwardError):
                await job.cancel()
        try:
            result = await job.result()
            tenant.saw_value("result in the client", job.id, result)
            state = "SUCCEEDED" if result == order.payload else f"the wrong result {result!r:.200}"
        except JobFailedError as error:
            state = error.state
        except CapwardError as error:
            state = f"the error {error}"
        self._history.endings.append(Ending(record.job, "client", state, time.time()))
        if roll > 1 - MEDDLED_SHARE:
            with suppress(CapwardError):
                await submit()

    async def _by_http(self, order, _):
        record = order.record
        body = {"topic": record.topic, "payload": order.payload, "labels": order.labels}
        answer = await order.tenant.call(
            "POST", "/jobs", json=body | {"idempotency_key": order.key}
        )
        if answer is None:
            return
        job_id = answer.json().get("job_id", "")
        record.job = job_id and order.tenant.job_name(job_id)
        if answer.is_success:
            record.acknowledged = time.time()
            order.tenant.saw("receipt", job_id, answer.json()["tenant"])
        else:
            record.refusal = answer.json()["code"]

    async def _by_bus(self, order, dice):
        """As a stock CAP publisher does it. Nothing acknowledges these."""
        tenant, name = order.tenant, f"ctx:{order.job_id}"
        request = {"job_id": order.job_id, "topic": order.record.topic, "labels": order.labels}
        request |= {"context_ptr": f"redis://{name}", "meta": {"idempotency_key": order.key}}
        await tenant.upload(name, order.payload)
        with suppress(NatsError):
            await tenant.nats.publish("sys.job.submit", packet("faults", job_request=request))
        if dice.random() < MEDDLED_SHARE:
            await asyncio.sleep(dice.uniform(0, 0.02))
            await tenant.upload(name, {"n": "swapped", "tenant": tenant.name, "seconds": 0})
