"""`capward demo` and `capward bench`. Each starts a mesh of its own, and removes it."""

import importlib.util
from enum import StrEnum
from typing import Annotated

import typer

from capward_cli import exits
from capward_cli.exits import InputError
from capward_cli.output import AsJson


def _need_sdk() -> None:
    if importlib.util.find_spec("cap") is None:
        raise InputError("this needs the CAP SDK. Run: pip install cap-sdk-python")


class Show(StrEnum):
    JOBS = "jobs"
    KUBERNETES = "kubernetes"


def demo(
    show: Annotated[Show, typer.Argument(help="What to show.")] = Show.JOBS,
    stay: Annotated[
        bool, typer.Option("--stay", help="Instead, run a lively fleet for the dashboard.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the boundary at work, checking each step. Exits 1 if one fails."""
    if show is Show.KUBERNETES:
        if stay:
            raise InputError("--stay goes with the demo of jobs, not with that of Kubernetes")
        from capward_cli.demo import kubernetes

        passed = kubernetes.tell(as_json)
    elif stay:
        from capward_cli.demo import lively

        passed = lively.stay(as_json)
    else:
        _need_sdk()
        from capward_cli.demo import story

        passed = story.tell(as_json)
    if not passed:
        raise typer.Exit(exits.REFUSED)


def bench(
    jobs: Annotated[int, typer.Option(min=100, help="Jobs in each round.")] = 30_000,
    rounds: Annotated[int, typer.Option(min=1, help="Figures are medians over these.")] = 3,
    stock: Annotated[bool, typer.Option("--stock", help="Also measure the SDK's Agent.")] = False,
    flood: Annotated[
        int,
        typer.Option(min=0, metavar="SECONDS", help="Instead, measure a flood of forged packets."),
    ] = 0,
    evidence: Annotated[
        int, typer.Option(min=0, metavar="RECORDS", help="Instead, measure an evidence log.")
    ] = 0,
    files: Annotated[
        int, typer.Option(min=0, max=10_000, help="Instead, measure the node host on these.")
    ] = 0,
    nodes: Annotated[
        int, typer.Option(min=0, max=5000, help="Instead, measure placement over these.")
    ] = 0,
    workers: Annotated[
        int, typer.Option(min=0, max=20_000, help="Instead, measure a fleet of so many.")
    ] = 0,
    waiting: Annotated[
        int, typer.Option(min=0, max=500_000, help="Instead, measure beside so many that wait.")
    ] = 0,
    soak: Annotated[
        int, typer.Option(min=0, metavar="MINUTES", help="Instead, watch memory under load.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Measure submit to outcome, with every check on, beside a bare NATS relay."""
    if workers:
        from capward_cli.bench import fleet

        fleet.run(max(2, workers), jobs, rounds, as_json)
        return
    if waiting or soak:
        from capward_cli.bench import endurance

        if waiting:
            endurance.with_waiting(waiting, jobs, rounds, as_json)
        else:
            endurance.soak(soak, as_json)
        return
    if nodes:
        from capward_cli.bench import placement

        placement.run(nodes, as_json)
        return
    if files:
        from capward_cli.bench import host

        host.run(files, as_json)
        return
    if evidence:
        from capward_cli.bench import log

        log.run(evidence, as_json)
        return
    if flood:
        from capward_cli.bench import flood as flooding

        flooding.run(flood, as_json)
        return
    if stock:
        _need_sdk()
    from capward_cli.bench import measure

    measure.report(measure.run(jobs, rounds, stock), as_json)
