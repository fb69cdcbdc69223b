"""`capward demo`. It starts a mesh of its own, and removes it."""

from typing import Annotated, Literal

import typer

from capward_cli import exits
from capward_cli.arguments import require_sdk
from capward_cli.exits import InputError


def demo(
    show: Annotated[Literal["jobs", "kubernetes"], typer.Argument(help="What to show.")] = "jobs",
    stay: Annotated[
        bool, typer.Option("--stay", help="Instead, run a busy fleet for the dashboard.")
    ] = False,
) -> None:
    """Show the boundary at work, checking each step. Exits 1 if one fails."""
    if show == "kubernetes":
        if stay:
            raise InputError("--stay goes with the demo of jobs, not with that of Kubernetes")
        from capward_cli.demo import kubernetes

        passed = kubernetes.run()
    elif stay:
        from capward_cli.demo import busy_fleet

        passed = busy_fleet.run()
    else:
        require_sdk()
        from capward_cli.demo import jobs

        passed = jobs.run()
    if not passed:
        raise typer.Exit(exits.REFUSED)
