"""Format 1 to 2, on more than one slice. tests/upgrade has data that the release itself wrote."""

import msgspec
from structlog.testing import capture_logs

from capward_dispatcher import script
from tests.lifecycle.machine import Snapshot, check_queues, check_slots, check_timers

DELAYED = 2500
pack = msgspec.msgpack.encode


def write_format_1(driver):
    redis, now = driver.redis.pipeline(), driver.now

    def job(name, seq, **fields):
        known = {"id": name, "trace": name, "topic": "job.a", "request": "", "input": "input:1"}
        known |= {"state": "PENDING", "seq": seq, "attempts": 0}
        redis.set(f"job:{name}", pack(known | fields))

    for n in range(DELAYED):
        job(f"d{n}", 10 + n, retry_at=now + 500, attempts=1)
        redis.zadd("dispatch:delays", {f"d{n}": now + 500})
    lanes = {"job.a": 2**48 + 2, "job.a\ngpu": 2**48 + 1}
    job("plain", 2)
    job("gpu", 1, requires=["gpu"])
    for name, (lane, rank) in zip(["plain", "gpu"], lanes.items(), strict=True):
        redis.zadd(f"dispatch:lane:{lane}", {name: rank})
    worker = {"id": "w", "load": 0, "closed": 0, "turn": 0, "doubt": 0, "settled": 0, "slots": 2}
    worker |= {"at": now, "seen": now, "revision": 1, "crew": "c", "listed": "c"}
    redis.hset("dispatch:workers", "w", pack(worker)).zadd("dispatch:free:c", {"w": 0})
    state = {"seq": 5000, "turn": 0, "waiting": 2, "paused": 0, "doubt": 0, "mark": now}
    redis.mset({"dispatch:lanes": pack(lanes), "dispatch:state": pack(state), "dispatch:format": 1})
    redis.set("job:damaged", b"\xc1").zadd("dispatch:delays", {"damaged": now + 60_000})
    redis.execute()


def test_jobs_of_format_1_go_on_after_a_migration_that_was_interrupted(driver):
    write_format_1(driver)
    one_slice = f"local function slice()\n{script.MIGRATIONS[0]}\nend return slice()"
    assert driver.redis.eval(one_slice, 0)
    with capture_logs() as lines:
        for _ in range(2):
            driver.complete(driver.store.open())
    assert [(line["event"], line["found"], line["to"]) for line in lines] == [("migrating", "1", 2)]
    assert driver.redis.get("dispatch:format") == b"2"
    assert driver.redis.getdel("job:damaged") == b"\xc1"
    driver.redis.zrem("dispatch:delays", "damaged")
    now = Snapshot(driver.redis)
    assert len(now.having("DELAYED")) == DELAYED
    assert not [key for key in now.values if "lane" in key or "migrated" in key]
    for check in (check_queues, check_slots, check_timers):
        check(now)
    driver.run(driver.worker("w", "ab", slots=3))
    assert [job.id for job in driver.sent] == ["gpu", "plain"]
    driver.work_for(1000)
    assert [(job.id, job.attempts) for job in driver.sent] == [("d0", 2)]
