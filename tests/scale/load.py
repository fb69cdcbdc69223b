"""Jobs that keep coming while a test does things to the mesh."""

import asyncio
import itertools
from collections import Counter
from contextlib import AsyncExitStack, suppress
from functools import partial

import httpx

from capward.client import Client
from capward.errors import UnavailableError
from capward.worker import Worker
from tests.support.actors import unique
from tests.support.cluster import SETTLE_SECONDS
from tests.support.mesh import eventually, until

STRICT = {
    "SCHEMA_ENFORCEMENT": "enforce",
    "WORKER_ATTESTATION": "enforce",
    "WORKER_READINESS_REQUIRED": "true",
}
OPEN_JOBS = 12


def answered(ask):
    """The first HTTP answer that is not "try again"."""

    def once():
        with suppress(httpx.TransportError):  # a gateway that ends takes its connections along
            return (got := ask()).status_code != 503 and got

    answer = until(once, SETTLE_SECONDS)
    assert answer.is_success, answer.text
    return answer


def assert_log_verifies(mesh, folder):
    for command in (("export", "--out", folder), ("verify", folder)):
        done = mesh.cli("evidence", *command)
        assert done.returncode == 0, done.stdout + done.stderr


class Load:
    """`capward.client` keeps a number of jobs open, until `finish`."""

    def __init__(self, scene):
        self.scene = scene
        self.results = {}  # for each acknowledged job: its number, and its output or error
        self.runs = Counter()  # by number
        self.numbers = itertools.count(1)
        self.ending = False
        self._lines = []
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        logins = self.scene.logins
        client = Client(logins.nats["publisher"], timeout=SETTLE_SECONDS)
        self.client = await self._stack.enter_async_context(client)
        for _ in range(OPEN_JOBS):
            self.add(self._submit())
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def _spawn(self, work):
        task = asyncio.create_task(work)

        async def end():
            while task.cancel():
                await asyncio.wait([task], timeout=0.1)

        self._stack.push_async_callback(end)
        return task

    def add(self, line):
        """Another source of jobs, which runs until `ending`."""
        self._lines.append(self._spawn(line))

    def serve(self, count=2):
        """Start that many `capward.worker`s, which double numbers."""

        async def double(number: int):
            self.runs[number] += 1
            await asyncio.sleep(0.05)
            return 2 * number

        for _ in range(count):
            worker_id, logins = unique("worker"), self.scene.logins
            worker = Worker(
                worker_id,
                token=self.scene.credential(worker_id),
                pool=self.scene.pool,
                concurrency=3,
                heartbeat_seconds=0.3,
                nats_url=logins.nats["worker"],
            )
            worker.job(self.scene.topic)(double)
            self._spawn(worker.serve())

    async def _submit(self):
        while not self.ending:
            number = next(self.numbers)
            job = await self.client.submit(self.scene.topic, number)
            try:
                self.results[job.id] = number, await job.result(timeout=SETTLE_SECONDS)
            except (UnavailableError, TimeoutError):
                raise AssertionError(f"stuck: {self.scene.job(job.id)}") from None
            except Exception as error:
                self.results[job.id] = number, error

    async def goes_on(self, jobs=2 * OPEN_JOBS):
        """Return once that many more have ended."""
        goal = len(self.results) + jobs
        await eventually(
            lambda: len(self.results) >= goal or any(line.done() for line in self._lines),
            SETTLE_SECONDS,
        )
        for line in self._lines:
            assert not line.done(), line.result()

    async def finish(self):
        """Wait for the open jobs, and return those whose output is not twice their number."""
        self.ending = True
        await asyncio.gather(*self._lines)
        return {job: pair for job, pair in self.results.items() if pair[1] != 2 * pair[0]}

    def recorded(self, kind):
        """How many records of that kind the evidence has for each job."""
        counts, page = Counter(), {"next_cursor": ""}
        query = {"kind": kind, "topic": self.scene.topic, "limit": 1000}
        while True:
            cursor = {"cursor": page["next_cursor"]} if page["next_cursor"] else {}
            ask = partial(self.scene.http.get, "/evidence", params=query | cursor)
            page = answered(ask).json()
            counts.update(record["job"] for record in page["items"])
            if not page.get("next_cursor"):
                return counts

    async def assert_one_outcome_each(self):
        assert await self.finish() == {}
        assert self.recorded("job.outcome") == dict.fromkeys(self.results, 1)
        for job_id in self.results:  # an announcement may repeat, but only unchanged
            assert len({each.SerializeToString() for each in self.scene.outcomes[job_id]}) <= 1
