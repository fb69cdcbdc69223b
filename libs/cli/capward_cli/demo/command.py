"""`capward demo`. It starts a mesh of its own, and removes it."""

from enum import StrEnum
from typing import Annotated

import typer

from capward_cli import exits, output
from capward_cli.arguments import require_sdk
from capward_cli.exits import InputError


class Subject(StrEnum):
    JOBS = "jobs"
    KUBERNETES = "kubernetes"


def demo(
    show: Annotated[Subject, typer.Argument(help="What to show.")] = Subject.JOBS,
    stay: Annotated[
        bool, typer.Option("--stay", help="Instead, run a busy fleet for the dashboard.")
    ] = False,
) -> None:
    """Show the boundary at work, checking each step. Exits 1 if one fails."""
    if show is Subject.KUBERNETES:
        if stay:
            raise InputError("--stay goes with the demo of jobs, not with that of Kubernetes")
        from capward_cli.demo import kubernetes

        passed = kubernetes.tell(as_json=output.wants_json())
    elif stay:
        from capward_cli.demo import busy_fleet

        passed = busy_fleet.run()
    else:
        require_sdk()
        from capward_cli.demo import jobs

        passed = jobs.run()
    if not passed:
        raise typer.Exit(exits.REFUSED)
