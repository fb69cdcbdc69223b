"""The dispatcher's script on a real Redis, with no bus, and with a clock that the test sets."""

import asyncio
import sys
from contextlib import ExitStack
from unittest.mock import patch

import msgspec
from redis import Redis

from capward.mesh.api.dispatcher import Admission, Report
from capward.mesh.connect import redis_client
from capward_dispatcher import script
from capward_dispatcher.lifecycle import EventKind
from capward_dispatcher.operations import (
    Admit,
    ApplyReport,
    Batch,
    ClearEntries,
    Group,
    Terms,
    Tick,
    UpdateWorker,
)
from capward_dispatcher.runner import Runner
from capward_dispatcher.settings import Settings
from capward_dispatcher.store import JobStore

START_MS = 1_800_000_000_000
RETENTION_MS = 100_000_000  # as a Lua number, Redis 7.2.4 would read "1e+8"
TIMEOUT_MS = 3000
GROUPS = {
    "a": Group({"job.a": Terms(TIMEOUT_MS, 1, checked=False, placed=False)}, frozenset()),
    "ab": Group(
        {
            "job.a": Terms(TIMEOUT_MS, 1, checked=False, placed=False),
            "job.b": Terms(TIMEOUT_MS, 0, checked=True, placed=True),
        },
        frozenset({"gpu"}),
    ),
}

# Every test also shows that only strings reach Redis. It is one line, so errors keep theirs.
_WATCHED = """
local server = redis
local function watched(call)
  return function(...)
    for i = 1, select('#', ...) do
      assert(type((select(i, ...))) == 'string', 'an argument of ' .. (...) .. ' is no string')
    end
    return call(...)
  end
end
local redis = {call = watched(server.call), pcall = watched(server.pcall)}
redis.error_reply = server.error_reply
""".replace("\n", " ")


class Driver(ExitStack):
    """It also stands in for the service that the runner reports to."""

    def __init__(self, url, change=lambda source: source, **settings):
        super().__init__()
        self.now = START_MS
        self.redis = self.enter_context(Redis.from_url(url))
        self.redis.flushall()
        self.bugs, self.events, self.entries, self.validations = [], [], [], []
        self.answer = None
        self.groups = dict(GROUPS)
        self.complete = self.enter_context(asyncio.Runner()).run
        client = redis_client.connect(url)
        self.callback(lambda: self.complete(client.aclose()))
        source = change(script.source().replace("#!lua\n", f"#!lua\n{_WATCHED}"))
        settings = Settings(retention_seconds=RETENTION_MS / 1000, **settings)
        with patch.object(script, "source", lambda: source):
            self.store = JobStore(client, settings, self.report_bug, lambda: self.now)
        self.runner = Runner(self, self.store)

    def report_bug(self):
        self.bugs.append(str(sys.exception()))

    async def retry_outages(self, action):
        return await action()

    def run(self, *ops, sending=True):
        """The replies. `events` are then those of this call."""
        batch = Batch([*ops, ClearEntries(self.entries)], self.groups, sending)
        runs, replies = self.complete(self.runner.apply(batch))
        entries = [entry for run in runs for entry in (run.entry, run.placed) if entry]
        self.entries = [entry.id for entry in entries]
        self.events = [event for entry in entries for event in entry.events]
        self.answer = runs[-1].answer
        self.validations += [each for run in runs for each in run.answer.validations]
        return replies[:-1]

    def jobs_with(self, kind):
        return [event.job for event in self.events if event.kind is kind]

    @property
    def sent(self):
        return self.jobs_with(EventKind.SEND)

    def job(self, job_id):
        return self.complete(self.store.jobs([job_id]))[0]

    def record(self, key):
        return msgspec.msgpack.decode(self.redis.get(key))

    def advance(self, ms):
        """Keys that expire get older too."""
        self.now += ms
        self.redis.eval(
            """for _, key in ipairs(redis.call('KEYS', '*')) do
              local left = redis.call('PTTL', key)
              if left >= 0 then redis.call('PEXPIRE', key, string.format('%d', left - ARGV[1])) end
            end""",
            0,
            ms,
        )

    def tick(self):
        """With every result applied."""
        self.run()
        earlier = self.events
        (reply,) = self.run(Tick(self.answer.clock, takes_validations=True))
        self.events = earlier + self.events
        return reply

    def work_for(self, ms):
        """Let time pass in steps too short for an outage. Returns all the events."""
        events = []
        for _ in range(ms // 1000):
            self.advance(1000)
            self.tick()
            events += self.events
        return events

    def admission(self, job_id, topic="job.a", payload="{}", **fields):
        """With the copy that the validator would have made."""
        key = f"input:{job_id}:{len(payload)}"
        self.redis.set(key, payload, px=60_000, nx=True)
        self.redis.set(original := f"ctx:{job_id}", "{}", px=RETENTION_MS, nx=True)
        known = {
            "original": original,
            "topic": topic,
            "request": "CgFh",
            "input": key,
            "digest": payload,
        }
        return Admit(Admission(job_id, f"trace-{job_id}", "test", "print", **known | fields))

    def worker(self, worker_id, group="a", slots=1, state="live", **fields):
        group = group if state == "live" else ""
        return UpdateWorker(worker_id, self.now, 1, state, group, slots, self.now, **fields)

    def report(self, job, state="SUCCEEDED", kind="result"):
        if stored := state == "SUCCEEDED":
            self.redis.set(f"res:{job.id}", "1")
        said = Report(kind, job.id, job.worker, job.attempt_id, state=state, stored=stored)
        return ApplyReport(said)
