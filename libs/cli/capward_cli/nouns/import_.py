"""`capward import`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from capward.mesh.base.environment import lookup
from capward_cli import files, output, registry_changes
from capward_cli.api import Api
from capward_cli.arguments import DryRun, WithoutPolicy
from capward_cli.exits import InputError

app = typer.Typer(help="Bring an existing fleet's configuration in.")


@app.command()
def pools(
    file: Annotated[Path, typer.Argument(help="A pools.yaml.")],
    add_missing: Annotated[
        bool, typer.Option("--add-missing", help="Register its topics in a filled registry too.")
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Fill an empty topic registry from a map of topics to pools."""
    if not isinstance(content := files.load(file), dict):
        raise InputError(f"{file} must be a mapping with topics and pools")
    with Api.discover() as api:
        body = {"map": content, "add_missing": add_missing}
        answer = api.post("/import/pools", body, {"dry_run": dry_run})
    registry_changes.show(answer, dry_run=dry_run)


@app.command()
def cordum(
    redis: Annotated[
        str | None,
        typer.Option(
            help="Cordum's Redis. It is only read.",
            show_default="$CORDUM_REDIS_URL, or the file $CORDUM_REDIS_URL_FILE",
        ),
    ] = None,
    without_policy: WithoutPolicy = False,
    dry_run: DryRun = False,
) -> None:
    """Copy a Cordum deployment's documents and schemas. Its workers' tokens keep working."""
    from capward_cli import cordum_source

    if not (url := redis or lookup(os.environ, "CORDUM_REDIS_URL")):
        raise InputError("name Cordum's Redis: --redis, CORDUM_REDIS_URL or CORDUM_REDIS_URL_FILE")
    source = cordum_source.read(url)
    body = {"documents": source.documents, "schemas": source.schemas}
    chosen = {"without_policy": without_policy}
    with Api.discover() as api:
        answer = api.post("/import/cordum", body | chosen, {"dry_run": dry_run})
    left: dict[str, Any] = {"not_copied": source.not_copied, "stops_working": source.stops_working}
    registry_changes.show(answer | left, dry_run=dry_run)
    for heading, lines in left.items():
        if lines:
            output.say(f"{heading.replace('_', ' ').capitalize()}:")
            output.say(*(f"  {line}" for line in lines))
