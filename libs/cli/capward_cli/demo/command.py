"""`capward demo`. It starts a mesh of its own, and removes it."""

from enum import StrEnum
from typing import Annotated

import typer

from capward_cli import exits
from capward_cli.arguments import require_sdk
from capward_cli.exits import InputError
from capward_cli.output import AsJson


class Subject(StrEnum):
    JOBS = "jobs"
    KUBERNETES = "kubernetes"


def demo(
    show: Annotated[Subject, typer.Argument(help="What to show.")] = Subject.JOBS,
    stay: Annotated[
        bool, typer.Option("--stay", help="Instead, run a busy fleet for the dashboard.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Subject the boundary at work, checking each step. Exits 1 if one fails."""
    if show is Subject.KUBERNETES:
        if stay:
            raise InputError("--stay goes with the demo of jobs, not with that of Kubernetes")
        from capward_cli.demo import kubernetes

        passed = kubernetes.tell(as_json=as_json)
    elif stay:
        from capward_cli.demo import busy_fleet

        passed = busy_fleet.run(as_json=as_json)
    else:
        require_sdk()
        from capward_cli.demo import jobs

        passed = jobs.run(as_json=as_json)
    if not passed:
        raise typer.Exit(exits.REFUSED)
