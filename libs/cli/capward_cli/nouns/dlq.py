"""`capward dlq`."""

import typer

from capward_cli import output
from capward_cli.api import Api, segment
from capward_cli.arguments import JobId, Limit, Tenant

app = typer.Typer(help="Dead letters: jobs that were refused or failed.")


@app.command("list")
def list_letters(limit: Limit = 100, tenant: Tenant = None) -> None:
    """List dead letters, newest first. `capward job show` has the details."""
    with Api.discover(tenant) as api:
        found = list(api.pages("/dlq/page", limit))
    columns = ("job_id", "tenant", "topic", "status", "attempts", "reason_code", "reason")
    output.listing(found, columns, "No dead letters.")


@app.command()
def retry(id: JobId, tenant: Tenant = None) -> None:
    """Submit the job again, and print its new id. If that is refused, the dead letter stays."""
    with Api.discover(tenant) as api:
        accepted = api.post(f"/dlq/{segment(id)}/retry")
    output.result(accepted, accepted["job_id"])


@app.command()
def remove(id: JobId, tenant: Tenant = None) -> None:
    """Remove a dead letter."""
    with Api.discover(tenant) as api:
        api.delete(f"/dlq/{segment(id)}")
    output.result({"job_id": id}, f"Removed the dead letter of {id}.")
