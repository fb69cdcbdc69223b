"""The load that every peer gets. These modules run in the peers' environment, without capward.

A peer's module is both its worker's application and, run as a program, its client.
"""

import asyncio
import gc
import json
import os
import sys
import time

URL = os.environ["PEER_REDIS_URL"]
gc.set_threshold(50_000, 20, 20)  # as in capward's own processes
TEXT = "x" * 480  # with `n`, about 500 bytes of JSON
CHUNK = 500  # jobs that are submitted before their results are read; as for capward
IN_FLIGHT = 3000
TOGETHER = int(os.environ.get("PEER_TOGETHER", 50))  # calls that an async client overlaps
IDLE_TRIPS = 300


def payload(number):
    return {"n": number, "text": TEXT}


def echo(given):
    return {"n": given["n"]}


async def _each(action, items):
    found = []
    for start in range(0, len(items), TOGETHER):
        found += await asyncio.gather(*map(action, items[start : start + TOGETHER]))
    return found


async def _rate(submit, result, count):
    open_chunks, started = [], time.perf_counter()

    async def collect():
        numbers, handles = open_chunks.pop(0)
        results = await _each(lambda handle: result(handle, 0.02), handles)
        assert results == [{"n": number} for number in numbers]

    for start in range(0, count, CHUNK):
        numbers = range(start, min(count, start + CHUNK))
        open_chunks.append((numbers, await _each(submit, list(map(payload, numbers)))))
        if len(open_chunks) * CHUNK >= IN_FLIGHT:
            await collect()
    while open_chunks:
        await collect()
    return count / (time.perf_counter() - started)


async def measure(submit, result):
    """`result(handle, pause)` waits for a job's result, and pauses so long between polls."""
    await _rate(submit, result, 2 * CHUNK)  # warms up
    rate, trips = await _rate(submit, result, int(sys.argv[1])), []
    for number in range(IDLE_TRIPS):
        await asyncio.sleep(0.005)
        started = time.perf_counter()
        assert await result(await submit(payload(number)), 0.0005) == {"n": number}
        trips.append(1000 * (time.perf_counter() - started))
    print(json.dumps({"rate": rate, "trips": trips}))
