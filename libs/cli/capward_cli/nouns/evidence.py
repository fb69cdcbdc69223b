"""`capward evidence`."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from capward_cli import output
from capward_cli.api import Api
from capward_cli.arguments import Limit
from capward_cli.output import AsJson

app = typer.Typer(help="The record of what the mesh decided and did.")

Filter = Annotated[str | None, typer.Option()]
Moment = Annotated[str | None, typer.Option(help="An RFC 3339 time.")]


def _gist(record: dict[str, Any]) -> str:
    detail = record.get("detail", {})
    if record["kind"] == "refusals.counted":
        return " ".join(f"{code}={count}" for code, count in detail.items())
    words = (*map(detail.get, ("action", "result", "state", "standing")), record.get("code"))
    silent = ["silent"] if detail.get("live") is False else []
    return " ".join([*filter(None, words), *silent])


def print_records(records: Iterable[dict[str, Any]]) -> None:
    output.table(
        ("index", "time", "kind", "about", "who", "what"),
        (
            (
                *(each["index"], each["time"], each["kind"]),
                each.get("job") or each.get("detail", {}).get("target"),
                *(each.get("actor") or each.get("worker"), _gist(each)),
            )
            for each in records
        ),
        "No record matches.",
    )


@app.command("list")
def list_records(
    job: Filter = None,
    worker: Filter = None,
    topic: Filter = None,
    actor: Filter = None,
    operation: Filter = None,
    kind: Annotated[str | None, typer.Option(help="Such as job.refused, or just job.")] = None,
    since: Moment = None,
    until: Moment = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List the latest records that match every filter, in the order of the log."""
    query = {"job": job, "worker": worker, "topic": topic, "actor": actor, "operation": operation}
    query |= {"kind": kind, "since": since, "until": until}
    with Api.discover() as api:
        found = list(api.pages("/evidence", limit, query))[::-1]
    if as_json:
        output.json({"items": found})
    else:
        print_records(found)
