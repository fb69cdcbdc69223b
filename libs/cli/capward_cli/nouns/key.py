"""`capward key`."""

from typing import Annotated

import typer

from capward.mesh.policy.records import Role
from capward_cli import output
from capward_cli.api import Api, segment

app = typer.Typer(help="Keys for the HTTP API.")


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="How the evidence names it.")],
    role: Annotated[Role, typer.Option(case_sensitive=False)],
) -> None:
    """Create a key and print it."""
    with Api.discover() as api:
        issued = api.post("/keys", {"name": name, "role": role})
    output.hint(f"The {role} key {name}. It is shown only this once:")
    output.result(issued, issued["key"])


@app.command("list")
def list_keys() -> None:
    """List keys, revoked ones too."""
    with Api.discover() as api:
        found = api.get("/keys")["items"]
    output.listing(found, ("name", "role", "id", "created_at", "revoked_at"))


@app.command()
def revoke(name: Annotated[str, typer.Argument(help="Or its id.")]) -> None:
    """Revoke a key."""
    with Api.discover() as api:
        api.delete(f"/keys/{segment(name)}")
    output.result({"name": name}, f"Revoked {name}.")
