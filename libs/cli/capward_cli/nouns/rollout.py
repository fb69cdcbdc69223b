"""`capward rollout`."""

import re
from collections import Counter
from typing import Annotated, Any, Final

import typer

from capward.errors import Code
from capward_cli import exits, output
from capward_cli.api import Api
from capward_cli.arguments import seconds_of
from capward_cli.exits import ApiRefusedError

app = typer.Typer(help="From observing (phase 1) to full enforcement (phase 3), and back.")

SHOWN: Final = 20  # findings of one kind
Phase = Annotated[int | None, typer.Option(min=1, max=3)]
Grandfather = Annotated[
    bool, typer.Option("--grandfather", help="In phase 2, keep the workers seen so far.")
]
Readiness = Annotated[bool, typer.Option(help="Whether phase 3 requires a handshake.")]
Window = Annotated[str, typer.Option(help="How far back to look at jobs, such as 10m or 7d.")]


def _target(phase: int | None, window: str, **switches: bool) -> dict[str, Any]:
    return {"phase": phase, "window_seconds": round(seconds_of(window, "--window")), **switches}


def _print_findings(found: dict[str, Any]) -> None:
    shown = Counter[tuple[bool, str]]()
    for each in found["findings"]:
        group = (each["breaks"], each["kind"])
        shown[group] += 1
        if shown[group] <= SHOWN:
            often = f" ({each['count']} times, last {each['last_seen']})" if each["count"] else ""
            verdict = "would break" if each["breaks"] else "note"
            output.say(f"{verdict}: {each['kind']}: {each['subject']}: {each['message']}{often}")
            output.say(f"  fix: {each['fix']}")
    for (_, kind), count in shown.items():
        if count > SHOWN:
            output.say(f"and {count - SHOWN} more of {kind}; --json lists all")


def _print_phase(found: dict[str, Any]) -> None:
    output.result(found, f"This is phase {found['phase']}.")
    output.record(found["flags"])


@app.command()
def check(
    phase: Phase = None,
    grandfather: Grandfather = False,
    readiness: Readiness = True,
    window: Window = "24h",
) -> None:
    """Say who would break in phase 3, or in --phase. Exits 1 if anyone would."""
    query = _target(phase, window, grandfather=grandfather, readiness=readiness)
    with Api.discover() as api:
        found = api.get("/rollout", query)
    _print_findings(found)
    verdict = "Nothing would break" if found["safe"] else "Something would break"
    output.result(found, f"This is phase {found['phase']}. {verdict} in phase {found['target']}.")
    raise typer.Exit(exits.DONE if found["safe"] else exits.REFUSED)


@app.command()
def advance(
    phase: Phase = None,
    grandfather: Grandfather = False,
    readiness: Readiness = True,
    window: Window = "24h",
    force: Annotated[bool, typer.Option("--force", help="Even if something breaks.")] = False,
) -> None:
    """Move to the next phase, or to --phase, unless anything would break."""
    body = _target(phase, window, grandfather=grandfather, readiness=readiness)
    with Api.discover() as api:
        try:
            found = api.post("/rollout/advance", body | {"force": force})
        except ApiRefusedError as error:
            if error.code == Code.CONFLICT and (target := re.match(r"phase (\d)", error.message)):
                why = api.get("/rollout", body | {"phase": target[1]})
                error.body["findings"] = why["findings"]
                _print_findings(why)
            raise
    if not found["safe"]:
        _print_findings(found)
    _print_phase(found)


@app.command()
def back(phase: Phase = None) -> None:
    """Go back one phase, or to --phase. Nothing stands in its way."""
    with Api.discover() as api:
        _print_phase(api.post("/rollout/back", {"phase": phase}))
