"""`capward explain`."""

from typing import Annotated

import typer

from capward_cli import output
from capward_cli.api import Api, segment
from capward_cli.output import AsJson

app = typer.Typer(help="Every reason why work is not flowing.")


def _explain(kind: str, name: str, *, as_json: bool) -> None:
    with Api.discover() as api:
        found = api.get(f"/explain/{kind}/{segment(name)}")
    output.result(found, f"{kind} {name}: {found['summary']}", as_json=as_json)
    if as_json:
        return
    for reason in found["reasons"]:
        output.say(f"  {output.refusal(reason)}")
        for violation in reason.get("violations", ()):
            output.say(f"    {output.violation(violation)}")
    for noun in ("worker", "topic"):
        for part in found[f"{noun}s"]:
            output.say(
                f"{noun} {part['name']}:{'' if part['reasons'] else ' nothing is in the way'}"
            )
            for reason in part["reasons"]:
                output.say(f"  {output.refusal(reason)}")
    if found["left_out"]:
        output.say(f"and {found['left_out']} more, each further from it")


@app.command()
def job(id: Annotated[str, typer.Argument()], as_json: AsJson = False) -> None:
    """Why a job waits, for each worker, or how it ended."""
    _explain("job", id, as_json=as_json)


@app.command()
def worker(id: Annotated[str, typer.Argument()], as_json: AsJson = False) -> None:
    """Why a worker gets no jobs, for each topic."""
    _explain("worker", id, as_json=as_json)


@app.command()
def topic(name: Annotated[str, typer.Argument()], as_json: AsJson = False) -> None:
    """Why a topic's jobs wait, for each worker."""
    _explain("topic", name, as_json=as_json)
