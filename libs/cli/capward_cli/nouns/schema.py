"""`capward schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from capward.errors import Code, RefusedError
from capward_cli import files, output, schema_changes
from capward_cli.api import Api, segment
from capward_cli.arguments import DryRun, Force, Limit

app = typer.Typer(help="JSON Schemas for topics' inputs and outputs.")

Id = Annotated[str, typer.Argument(help="Such as ocr/ScanInput.")]


@app.command()
def add(
    id: Id,
    file: Annotated[Path, typer.Argument(help="JSON or YAML; - for standard input.")],
    force: Force = False,
    dry_run: DryRun = False,
) -> None:
    """Register a schema, or replace it. A replacement is first tried on recent payloads."""
    schema = files.load(file)
    with Api.discover() as api:
        check = schema_changes.check_replacements(api, {id: schema}, force=force)
        if dry_run:
            return output.result(check, f"{id} can be registered. Nothing was changed.")
        api.post("/schemas", {"id": id, "schema": schema})
        stored = api.get(f"/schemas/{segment(id)}")
    done = f"Registered {id} with digest {stored['digest'][:16]}."
    return output.result(stored | check, done)


@app.command()
def history(id: Id) -> None:
    """List a schema's versions, newest first."""
    with Api.discover() as api:
        found = api.get(f"/schema-versions/{segment(id)}")["items"]
    output.listing(found, ("digest", "created_at"))


@app.command("list")
def list_schemas(limit: Limit = 1000) -> None:
    """List schemas, newest first."""
    with Api.discover() as api:
        found = list(api.pages("/schemas", limit, member="schemas"))
    empty = "No schemas yet. Register one with `capward schema add ID FILE`."
    output.listing(found, ("id", "created_at", "digest"), empty)


@app.command()
def show(
    id: Id,
    digest: Annotated[str, typer.Option(help="An earlier version, by its digest's start.")] = "",
) -> None:
    """Print a schema."""
    with Api.discover() as api:
        if digest:
            versions = api.get(f"/schema-versions/{segment(id)}")["items"]
            found = next((each for each in versions if each["digest"].startswith(digest)), None)
        else:
            found = api.get(f"/schemas/{segment(id)}")
    if found is None:
        raise RefusedError(Code.NOT_FOUND, f"{id} has had no such digest. See `schema history`.")
    output.result(found, *json.dumps(found["schema"], indent=2).splitlines())


@app.command()
def remove(id: Id) -> None:
    """Remove a schema that nothing uses."""
    with Api.discover() as api:
        api.delete(f"/schemas/{segment(id)}")
    output.result({"id": id}, f"Removed {id}.")
