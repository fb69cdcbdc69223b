"""`capward status`."""

import typer

from capward_cli import exits, output
from capward_cli.api import Api
from capward_cli.output import AsJson


def status(as_json: AsJson = False) -> None:
    """Show each service, the flags, waiting jobs and refusals. Exits 1 if not healthy."""
    with Api.discover() as api:
        found = api.get("/status")
    if as_json:
        output.json(found)
    else:
        output.say(f"{api.url} is {'healthy' if found['healthy'] else 'NOT healthy'}")
        rows = []
        for name, replicas in found["services"].items():
            missing = sorted({each for replica in replicas for each in replica["waiting_for"]})
            ready = sum(not replica["waiting_for"] for replica in replicas)
            rows.append((name, f"{ready}/{len(replicas)}", missing if replicas else "a replica"))
        output.table(("service", "ready", "waits for"), rows)
        output.say()
        output.record(
            {name: found[name] for name in ("topics", "waiting", "refusals")} | found["flags"]
        )
    if not found["healthy"]:
        raise typer.Exit(exits.REFUSED)
