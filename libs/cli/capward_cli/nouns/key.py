"""`capward key`."""

from typing import Annotated, Any
from urllib.parse import quote

import typer

from capward.mesh.policy.records import MESH_ROLES, Role
from capward.mesh.protocol.names import nats_user
from capward_cli import output
from capward_cli.api import Api, segment
from capward_cli.arguments import seconds_of, several
from capward_cli.exits import InputError

app = typer.Typer(help="Keys for HTTP, gRPC, NATS and the payload port.")

NameOrId = Annotated[str, typer.Argument(help="Or its id.")]


def _scope(key: dict[str, Any]) -> str:
    return str(key.get("tenant", "*"))  # which is no tenant's name


def _print_issued(issued: dict[str, Any]) -> None:
    whose = f"the tenant {issued['tenant']}" if "tenant" in issued else "all tenants"
    name, role = issued["name"], issued["role"]
    output.hint(f"The {role} key {name}, for {whose}. It is shown only this once:")
    output.result(issued, issued["key"])
    output.hint("Over HTTP send it as X-API-Key; for this command set CAPWARD_API_KEY.")
    if role in ("admin", "publisher", "viewer"):
        login = f"{quote(nats_user(name), safe='')}:KEY@HOST:PORT"
        output.hint(f"On NATS log in as nats://{login}, and on the payload port redis://{login}.")


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="How the evidence names it.")],
    role: Annotated[Role, typer.Option(case_sensitive=False)],
    tenant: Annotated[
        str | None, typer.Option(help="The one that it acts for.", show_default="default")
    ] = None,
    all_tenants: Annotated[
        bool,
        typer.Option("--all-tenants", help=f"Act for all, as {', '.join(MESH_ROLES)} always do."),
    ] = False,
    topics: Annotated[
        list[str] | None,
        typer.Option("--topic", help="Let it submit only there; * and > match. Repeatable."),
    ] = None,
) -> None:
    """Create a key and print it."""
    if tenant is not None and all_tenants:
        raise InputError("give --tenant or --all-tenants, not both")
    if several(topics) == []:
        raise InputError("--topic is empty. Leave it out to allow every topic.")
    given = {"tenant": tenant, "all_tenants": all_tenants or None, "topics": several(topics)}
    with Api.discover() as api:
        _print_issued(api.post("/keys", {"name": name, "role": role} | given))


@app.command()
def rotate(
    name: NameOrId,
    overlap: Annotated[str, typer.Option(help="How long the old key counts, such as 1h.")] = "0",
) -> None:
    """Replace a key with a new one of the same name and rights, and print it."""
    body = {"overlap_seconds": seconds_of(overlap, "--overlap")}
    with Api.discover() as api:
        _print_issued(api.post(f"/keys/{segment(name)}/rotate", body))


@app.command("list")
def list_keys() -> None:
    """List keys, revoked ones too. The tenant * stands for all."""
    with Api.discover() as api:
        found = api.get("/keys")["items"]
    columns = ("name", "role", "id", "created_at", "revoked_at", "previous_until", "topics")
    output.listing(found, columns, tenant=_scope)


@app.command()
def revoke(name: NameOrId) -> None:
    """Revoke a key."""
    with Api.discover() as api:
        api.delete(f"/keys/{segment(name)}")
    output.result({"name": name}, f"Revoked {name}.")
