"""`capward schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from capward_cli import files, output
from capward_cli.api import Api, segment
from capward_cli.arguments import Limit
from capward_cli.output import AsJson

app = typer.Typer(help="JSON Schemas for topics' inputs and outputs.")

Id = Annotated[str, typer.Argument(help="Such as ocr/ScanInput.")]


@app.command()
def add(
    id: Id,
    file: Annotated[Path, typer.Argument(help="JSON or YAML; - for standard input.")],
    as_json: AsJson = False,
) -> None:
    """Register a schema, or replace it."""
    schema = files.load(file)
    with Api.discover() as api:
        api.post("/schemas", {"id": id, "schema": schema})
        stored = api.get(f"/schemas/{segment(id)}")
    output.result(stored, as_json, f"Registered {id} with digest {stored['digest'][:16]}.")


@app.command("list")
def list_schemas(limit: Limit = 1000, as_json: AsJson = False) -> None:
    """List schemas, newest first."""
    with Api.discover() as api:
        found = list(api.pages("/schemas", limit, member="schemas"))
    empty = "No schemas yet. Register one with `capward schema add ID FILE`."
    output.listing(found, as_json, ("id", "created_at", "digest"), empty)


@app.command()
def show(id: Id, as_json: AsJson = False) -> None:
    """Print a schema."""
    with Api.discover() as api:
        found = api.get(f"/schemas/{segment(id)}")
    if as_json:
        output.json(found)
    else:
        for line in json.dumps(found["schema"], indent=2).splitlines():
            output.say(line)


@app.command()
def remove(id: Id, as_json: AsJson = False) -> None:
    """Remove a schema that nothing uses."""
    with Api.discover() as api:
        api.delete(f"/schemas/{segment(id)}")
    output.result({"id": id}, as_json, f"Removed {id}.")
