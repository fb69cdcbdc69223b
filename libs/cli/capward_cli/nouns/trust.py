"""`capward trust`."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from capward_cli import files, output
from capward_cli.api import Api

app = typer.Typer(help="The keys with which the mesh signs for enrolled workers.")


def _show(trust: dict[str, Any]) -> None:
    following = [name for name in trust["keys"] if name != trust["current"]]
    brief = {name: trust[name] for name in ("scheduler_id", "current")} | {"next": following}
    output.show(trust if output.wants_json() else brief | {"rotated_at": trust["rotated_at"]})


@app.command()
def show() -> None:
    """Show the current key and the next."""
    with Api.discover() as api:
        _show(api.get("/trust"))


@app.command()
def rotate() -> None:
    """Move to the next key, which workers enrolled or pinned since the last rotation have."""
    with Api.discover() as api:
        _show(api.post("/trust/rotate"))
    output.note("Before rotating again, run `capward trust pin` for each enrolled worker.")


@app.command()
def pin(
    folders: Annotated[list[Path], typer.Argument(help="Written by `capward worker enrol`.")],
) -> None:
    """Give enrolled workers the mesh's present keys. They read them when they start."""
    from capward.mesh.connect import enrolment
    from capward_cli.local.folder import write_json

    paths = [each / enrolment.FILE_NAME if each.is_dir() else each for each in folders]
    found = {path: enrolment.read(path) for path in paths}
    with Api.discover() as api:
        keys = api.get("/trust")["keys"]
    for path, old in found.items():
        with files.writing(path):
            write_json(path, msgspec.structs.replace(old, keys=keys))
    output.result({"keys": list(keys)}, f"Pinned {' and '.join(keys)}.")
