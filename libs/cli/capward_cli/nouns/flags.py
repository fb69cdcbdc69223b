"""`capward flags`."""

from typing import Annotated

import typer

from capward_cli import output
from capward_cli.api import Api
from capward_cli.arguments import pairs

app = typer.Typer(help="How strictly the mesh enforces. Changes apply at once.")


@app.command()
def show() -> None:
    """Show the flags."""
    with Api.discover() as api:
        output.show(api.get("/config").get("boundary_hardening", {}))


@app.command("set")
def set_flags(
    settings: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=VALUE...",
            help="schema_enforcement and worker_attestation: off, warn or enforce. "
            "worker_readiness_required: true or false.",
        ),
    ],
) -> None:
    """Set one or more flags."""
    if len(settings) == 2 and "=" not in "".join(settings):
        settings = ["=".join(settings)]
    flags = {name.lower().replace("-", "_"): v for name, v in pairs(settings, "the flag").items()}
    with Api.discover() as api:
        api.post("/config", {"boundary_hardening": flags})
    show()
