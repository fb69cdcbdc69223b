"""`capward backup` and `capward restore`. Each imports what it needs when it runs."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from capward_cli import exits, output
from capward_cli.arguments import Directory


@contextmanager
def _file_errors(file: Path) -> Iterator[None]:
    """Report an OSError as bad input. One about the temporary draft names the file instead."""
    try:
        yield
    except OSError as error:
        ours = not error.filename or Path(error.filename).name.startswith(f".{file.name}.")
        path = file if ours else error.filename
        raise exits.InputError(f"{path} cannot be used: {error.strerror}") from None


def _contents(found: dict[str, Any]) -> str:
    return (
        f"the secrets, the registry at revision {found['revision']}, "
        f"and {found['records']} evidence records"
    )


def backup(
    file: Annotated[Path, typer.Argument(help="The file to write, such as mesh.zip.")],
    directory: Directory = None,
    redis: Annotated[
        str, typer.Option(metavar="URL", help="Where Redis is, if not where the folder says.")
    ] = "",
) -> None:
    """Write a running mesh's registry, secrets and evidence to one file.

    Exits 1 if the evidence log has an alert; the file then ends at the last checkpoint."""
    from capward_cli.backup import taking
    from capward_cli.local.folder import Folder

    with _file_errors(file):
        found = taking.take(Folder(directory), file, redis)
    caution = "It is not encrypted, and holds every secret of the mesh."
    output.result(found, f"Wrote {file}: {_contents(found)}.", caution)
    if not found["exact"]:
        output.hint("warning: the registry was changing, and the log is a little ahead of it")
    if found["alert"]:
        output.hint(f"warning: newer records are missing. The log is broken: {found['alert']}")
        raise typer.Exit(exits.REFUSED)


def restore(
    file: Annotated[Path, typer.Argument(help="A file that `capward backup` wrote.")],
    directory: Directory = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check all of the file, and write nothing.")
    ] = False,
) -> None:
    """Make a mesh from a backup, in a folder that is new or empty."""
    from capward_cli.backup import restoring
    from capward_cli.local.folder import Folder

    folder = Folder(directory)
    with _file_errors(file):
        found = restoring.restore(file, folder, dry_run=dry_run)
    done = f"{file} is whole" if dry_run else f"Restored {folder.path}"
    output.result(found, f"{done}: {_contents(found)}, as of {found['taken']}.")
    if not dry_run:
        settings = [f"{name}={shlex.quote(value)}" for name, value in found["settings"].items()]
        up = shlex.join(["capward", "up", "--dir", str(folder.path), *["--tls"] * found["tls"]])
        output.say("Make any later change again, revocations above all. Start it with:")
        output.say(f"  {' '.join([*settings, up])}")
