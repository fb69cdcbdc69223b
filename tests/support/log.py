"""Helpers that speak to a mesh's evidence log."""

import itertools

from capward.mesh.log import checkpoints

RUNS = itertools.count()


def event(name="operation_started", **fields):
    said = {"event": name, "operation_id": "op", "run_id": f"run-{next(RUNS)}", "sequence": 0}
    return said | {"namespace": "jobs"} | fields


def send(http, body):
    return http.post("/evidence/events", json={"event": body})


def grow(http, count=1):
    """Two records a time."""
    for _ in range(count):
        http.post(
            "/topics", json={"name": f"job.t{next(RUNS)}", "pool": "default"}
        ).raise_for_status()


def note_of(http):
    return http.get("/evidence/checkpoint").raise_for_status().text


def signed(http):
    return checkpoints.checked(note_of(http), http.get("/evidence/key").text)


def log_status(http):
    return http.get("/status").json()["evidence"] or {}
