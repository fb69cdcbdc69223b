"""The command and what it prints. It imports what it needs when it runs."""

from collections import Counter
from typing import Annotated, Final

import msgspec
import typer

from capward.mesh.connect import connection_file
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


def doctor(directory: Directory = None, nats: Urls = None, redis: Urls = None) -> None:
    """Try, harmlessly, what each login must not be able to do, and say how to fix what works."""
    import asyncio
    import os

    from capward.mesh.connect import tls
    from capward_cli.doctor import checks, targets

    target = targets.from_options(nats or (), redis or ())
    if directory or not (nats or redis):  # URLs alone must not draw in a mesh that was not named
        kept = targets.from_folder(directory or connection_file.default_directory())
        target = targets.Target(
            kept.nats | target.nats, kept.redis | target.redis, kept.api_url, kept.ca
        )
    target = msgspec.structs.replace(target, ca=tls.ca_from(os.environ) or target.ca)
    report = asyncio.run(checks.run_checks(target))
    counts = Counter(check.status for check in report.checks)
    if output.wants_json():
        output.json(msgspec.to_builtins(report))
    else:
        for check in report.checks:
            output.say(f"{check.status:<10} {check.name}: {check.rule}")
            lines = [*check.open, *(f"not checked: {why}" for why in check.unchecked)]
            if len(lines) > SHOWN + 1:
                lines[SHOWN:] = [f"and {len(lines) - SHOWN} more, which --json lists"]
            for line in lines + [f"Fix: {check.fix}"] * bool(check.fix):
                output.say(f"{'':<13}{line}")
        for note in report.notes:
            output.say(f"{'note':<10} {note}")
        output.say(", ".join(f"{counts[status]} {status}" for status in checks.Status))
    if counts[checks.Status.OPEN]:
        raise typer.Exit(exits.REFUSED)
