"""`capward status`."""

from typing import Any, Final

import typer

from capward_cli import exits, output
from capward_cli.api import Api

SHOWN_SHARE: Final = 0.01


def _span(seconds: int) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length} {unit}"
    return f"{seconds} seconds"


def _evidence(log: dict[str, Any]) -> dict[str, Any]:
    used, budget, left = log["stream_bytes"], log["budget_bytes"], log["seconds_left"]
    if used >= budget:
        outlook = "spent: new jobs are refused until `capward evidence archive` has run"
    else:
        outlook = "not being spent now" if left is None else f"lasts {_span(left)} at this rate"
        outlook += "; archived automatically at half" if log["auto_archive"] else ""
    return {
        "evidence": f"{log['records']} records, {log['archived']} archived",
        "budget": f"{used / budget:.0%} of {budget / 2**20:.4g} MiB used; {outlook}",
        "archive error": log["archive_error"],
        "ALERT": log["alert"],
    }


def status() -> None:
    """Show each service, the flags, waiting jobs, refusals and the evidence budget.

    Exits 1 if not healthy."""
    with Api.discover() as api:
        found = api.get("/status")
    if output.wants_json():
        output.json(found)
    else:
        output.say(f"{api.url} is {'healthy' if found['healthy'] else 'NOT healthy'}")
        rows = []
        for name, replicas in found["services"].items():
            missing = sorted({each for replica in replicas for each in replica["waiting_for"]})
            ready = sum(not replica["waiting_for"] for replica in replicas)
            backlog = sum(replica["backlog"] for replica in replicas) + sum(
                fill["messages"] for fill in found["intakes"].values() if fill["reader"] == name
            )
            waits = missing if replicas else "a replica"
            rows.append((name, f"{ready}/{len(replicas)}", backlog, waits))
        output.table(("service", "ready", "backlog", "waits for"), rows)
        output.say()
        output.record(
            {name: found[name] for name in ("topics", "waiting", "refusals")}
            | {
                f"{name} intake": f"{fill['share']:.0%} of its limit"
                for name, fill in found["intakes"].items()
                if fill["share"] >= SHOWN_SHARE
            }
            | found["flags"]
            | (_evidence(found["evidence"]) if found["evidence"] else {})
        )
    if not found["healthy"]:
        raise typer.Exit(exits.REFUSED)
