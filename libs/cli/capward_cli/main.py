"""The `capward` command. Modules that it loads import anything slow only when they run."""

import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from capward import __version__
from capward.errors import CapwardError
from capward_cli import declarations, exits, nouns, output, status
from capward_cli.bench.command import bench
from capward_cli.demo.command import demo
from capward_cli.doctor.command import doctor
from capward_cli.local import commands as local
from capward_cli.local import deploy
from capward_cli.nouns import backup


def _version(wanted: bool) -> None:
    if wanted:
        print(f"capward {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_version, is_eager=True)
    ] = False,
) -> None:
    """The trust boundary of a job fleet on NATS.

    Commands find the mesh through CAPWARD_URL with CAPWARD_API_KEY, or CAPWARD_DIR, or ./.capward.
    """


def create_app() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for serving in (local.up, local.dashboard, local.run, local.env, local.init):
        app.command()(serving)
    app.add_typer(deploy.app, name="deploy", no_args_is_help=True)
    for command in (doctor, status.status, backup.backup, backup.restore, demo, bench):
        app.command()(command)
    for declaring in (declarations.plan, declarations.apply, declarations.export):
        app.command()(declaring)
    nouns.register(app)
    return app


def _add_json_option(root: Any) -> None:
    """Give `--json` to every command. `output` then obeys it."""
    template = typer.Typer(add_completion=False)

    @template.command()
    def only_json(
        as_json: Annotated[
            bool, typer.Option("--json", help="Print JSON, errors too.", callback=output.set_json)
        ] = False,
    ) -> None: ...

    (option,) = typer.main.get_command(template).params
    option.expose_value = False
    commands = [root]
    for command in commands:
        if isinstance(command, TyperGroup):
            commands += command.commands.values()
        else:
            command.params.append(option)


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code."""
    # Until the parser reaches the option, this decides how a usage error is printed.
    output.set_json("--json" in takewhile(lambda argument: argument != "--", arguments))
    try:
        command = typer.main.get_command(create_app())
        _add_json_option(command)
        return int(command.main(arguments, "capward", standalone_mode=False) or exits.DONE)
    except (CapwardError, typer.TyperException) as error:
        return exits.report(error)


def main() -> None:
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `capward job list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = exits.DONE
    raise SystemExit(code)
