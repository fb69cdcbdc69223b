"""`capward node`."""

import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from capward.errors import Code
from capward_cli import exits, output
from capward_cli.exits import InputError
from capward_cli.output import AsJson

app = typer.Typer(help="Declare what stands on a node.")

FleetFile = Annotated[
    Path, typer.Option("--file", "-f", help="The fleet file, with a modules folder beside it.")
]


def compiled(file: Path, node: str, serial: int, as_json: bool) -> bytes:
    """The node's declaration. Prints every fault and exits, if there are any."""
    from capward_cli.nodes import compiler, sources

    try:
        return compiler.compile_node(sources.read(file), node, serial)
    except sources.CompileError as error:
        if as_json:
            code = Code.INVALID_REQUEST
            output.json(
                {"error": str(error), "code": code, "error_code": code, "faults": error.faults}
            )
        else:
            for fault in error.faults:
                output.note(f"error: {fault}")
        raise typer.Exit(exits.BAD_USAGE) from None


def _write(out: Path, data: bytes, mode: int, as_json: bool) -> None:
    """Whole or not at all."""
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is not a regular file")
    draft = ""
    try:
        handle, draft = tempfile.mkstemp(dir=out.resolve().parent, prefix=".capward-")
        with open(handle, "wb") as file:
            file.write(data)
        os.chmod(draft, mode)
        os.replace(draft, out.resolve())
    except OSError as error:
        with suppress(OSError):
            os.unlink(draft)
        raise InputError(f"{out} cannot be written: {error.strerror}") from None
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    output.result({"file": str(out), "digest": digest}, as_json, f"Wrote {out} ({digest}).")


@app.command("compile")
def compile_(
    node: Annotated[str, typer.Argument(help="A node of the fleet.", show_default=False)],
    file: FleetFile = Path("fleet.yaml"),
    serial: Annotated[int, typer.Option(min=0, help="A host refuses to go back.")] = 1,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A file to write.")] = None,
    as_json: AsJson = False,
) -> None:
    """Turn modules into one node's ordered declaration."""
    data = compiled(file, node, serial, as_json)
    if out is None:
        sys.stdout.write(data.decode())
    else:
        _write(out, data, 0o600, as_json)


@app.command("build-host")
def build_host(
    out: Annotated[Path, typer.Option("--out", "-o", help="A file to write.")] = Path(
        "capward-host.pyz"
    ),
    as_json: AsJson = False,
) -> None:
    """Write capward-host as one file that runs on a bare Python."""
    from capward_cli.nodes import bundle

    _write(out, bundle.build(), 0o755, as_json)
