"""`capward dlq`."""

import typer

from capward_cli import output
from capward_cli.api import Api, segment
from capward_cli.arguments import JobId, Limit

app = typer.Typer(help="Dead letters: jobs that were refused or failed.")


@app.command("list")
def list_letters(limit: Limit = 100) -> None:
    """List dead letters, newest first. `capward job show` has the details."""
    with Api.discover() as api:
        found = list(api.pages("/dlq/page", limit))
    columns = ("job_id", "topic", "status", "attempts", "reason_code", "reason")
    output.listing(found, columns, "No dead letters.")


@app.command()
def retry(id: JobId) -> None:
    """Submit the job again, and print its new id. If that is refused, the dead letter stays."""
    with Api.discover() as api:
        accepted = api.post(f"/dlq/{segment(id)}/retry")
    output.result(accepted, accepted["job_id"])


@app.command()
def remove(id: JobId) -> None:
    """Remove a dead letter."""
    with Api.discover() as api:
        api.delete(f"/dlq/{segment(id)}")
    output.result({"job_id": id}, f"Removed the dead letter of {id}.")
