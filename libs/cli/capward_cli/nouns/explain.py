"""`capward explain`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from capward_cli import output
from capward_cli.api import Api, segment
from capward_cli.arguments import Tenant

app = typer.Typer(help="Every reason why work is not flowing.")


def _lines(found: dict[str, Any]) -> Iterator[str]:
    for reason in found["reasons"]:
        yield f"  {output.refusal(reason)}"
        yield from (f"    {output.violation(each)}" for each in reason.get("violations", ()))
    for noun in ("worker", "topic"):
        for part in found[f"{noun}s"]:
            yield f"{noun} {part['name']}:{'' if part['reasons'] else ' nothing is in the way'}"
            yield from (f"  {output.refusal(reason)}" for reason in part["reasons"])
    if found["left_out"]:
        yield f"and {found['left_out']} more, each further from it"


def _explain(kind: str, name: str, tenant: str | None = None) -> None:
    with Api.discover(tenant) as api:
        found = api.get(f"/explain/{kind}/{segment(name)}")
    output.result(found, f"{kind} {name}: {found['summary']}", *_lines(found))


@app.command()
def job(id: Annotated[str, typer.Argument()], tenant: Tenant = None) -> None:
    """Why a job waits, for each worker, or how it ended."""
    _explain("job", id, tenant)


@app.command()
def worker(id: Annotated[str, typer.Argument()]) -> None:
    """Why a worker gets no jobs, for each topic."""
    _explain("worker", id)


@app.command()
def topic(name: Annotated[str, typer.Argument()], tenant: Tenant = None) -> None:
    """Why a topic's jobs wait, for each worker."""
    _explain("topic", name, tenant)
