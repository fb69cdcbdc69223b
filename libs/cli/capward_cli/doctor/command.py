"""The command and what it prints. It imports what it needs when it runs."""

from collections import Counter
from typing import Annotated, Final

import msgspec
import typer

from capward_cli import exits, output
from capward_cli.arguments import Directory

SHOWN: Final = 4  # lines under one check; on open servers there are dozens

Urls = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[PARTY=]URL",
        help="A role's or a service's login; bare, everyone's. Repeatable. Adds to --dir.",
    ),
]


def doctor(
    directory: Directory = None,
    nats: Urls = None,
    redis: Urls = None,
    api: Annotated[
        str,
        typer.Option(metavar="URL", help="The gateway. Without --dir, set CAPWARD_API_KEY too."),
    ] = "",
    grpc: Annotated[str, typer.Option(metavar="HOST:PORT", help="The gateway's gRPC port.")] = "",
) -> None:
    """Try what each party must not be able to do, and say how to fix what works.

    It adds two tenants with keys, workers and jobs of their own, and removes them again.
    Exits 1 if a check is open, and otherwise 3 if one could not be made.
    """
    from capward_cli.doctor import checks, targets
    from capward_cli.doctor.findings import Status

    report = checks.examine(targets.find(directory, nats or (), redis or (), api, grpc))
    counts = Counter(check.status for check in report.checks)
    output.result(msgspec.to_builtins(report))
    for check in report.checks:
        output.say(f"{check.status:<10} {check.name}: {check.rule}")
        lines = [*check.open, *(f"not checked: {why}" for why in check.unchecked)]
        if len(lines) > SHOWN + 1:
            lines[SHOWN:] = [f"and {len(lines) - SHOWN} more, which --json lists"]
        if check.fix:
            lines.append(f"Fix: {check.fix}")
        output.say(*(f"{'':<13}{line}" for line in lines))
    for note in report.notes:
        output.say(f"{'note':<10} {note}")
    output.say(", ".join(f"{counts[status]} {status}" for status in Status))
    if counts[Status.OPEN]:
        raise typer.Exit(exits.REFUSED)
    if counts[Status.UNCHECKED]:
        raise typer.Exit(exits.UNREACHABLE)
