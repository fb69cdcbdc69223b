"""`capward pods`."""

import math
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import msgspec
import typer

from capward_cli import exits, output
from capward_cli.arguments import seconds_of
from capward_cli.exits import InputError
from capward_cli.nouns.kube import print_manifests

if TYPE_CHECKING:
    from capward_reaper import ApplyReport, Cluster, PlanReport, Policy

app = typer.Typer(help="Delete finished Kubernetes Pods, with evidence first.")


# Lists, because a second selector that silently replaced the first would widen a deletion.
Namespace = Annotated[list[str], typer.Option("--namespace", "-n", help="The one namespace.")]
Selector = Annotated[
    list[str], typer.Option("--selector", "-l", help="Labels, such as app=etl. All must match.")
]
MinAge = Annotated[str, typer.Option(help="How long ago a Pod must have finished: 90m, 24h, 7d.")]
Limit = Annotated[int, typer.Option(help="The most Pods to delete in one run.")]
InCluster = Annotated[bool, typer.Option("--in-cluster", help="Use this Pod's service account.")]
Kubeconfig = Annotated[Path | None, typer.Option(help="A kubeconfig file.")]
Context = Annotated[str | None, typer.Option(help="A context of the kubeconfig.")]
Sink = Annotated[
    Literal["jsonl", "mesh"],
    typer.Option(help="Where evidence is kept. With mesh, open intents are reported too."),
]


def _policy(namespaces: list[str], selectors: list[str], min_age: str, limit: int) -> "Policy":
    from capward_reaper import Policy

    if len(set(namespaces)) > 1:
        raise InputError("give one --namespace. Each needs a run of its own.")
    seconds = math.ceil(seconds_of(min_age, "--min-age"))
    if seconds and min_age.strip()[-1].isdigit():
        raise InputError(f"--min-age {min_age!r} needs a unit: s, m, h or d")
    return Policy(namespaces[0], ",".join(selectors), seconds, limit)


def _cluster(kubeconfig: Path | None, context: str | None, *, in_cluster: bool) -> "Cluster":
    from capward_reaper import Cluster

    if in_cluster and (kubeconfig or context is not None):
        raise InputError("--in-cluster cannot be combined with --kubeconfig or --context")
    if in_cluster:
        return Cluster.in_cluster()
    if kubeconfig and context:
        return Cluster.from_kubeconfig(kubeconfig, context)
    return Cluster.auto(kubeconfig, context)


@contextmanager
def _event_stream(path: Path | None) -> Iterator[TextIO]:
    if path is None or str(path) == "-":
        yield sys.stderr if path is None else sys.stdout
        return
    try:
        file = path.open("a", encoding="ascii")
    except OSError as error:
        raise InputError(f"--events {path} cannot be written ({error.strerror})") from None
    try:
        yield file
    finally:
        with suppress(OSError):  # the report already counts any unflushed line as failed
            file.close()


@app.command()
def plan(
    namespace: Namespace,
    selector: Selector,
    min_age: MinAge = "24h",
    limit: Limit = 100,
    in_cluster: InCluster = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    sink: Sink = "jsonl",
) -> None:
    """Say what apply would do with each Pod, and why. Changes nothing."""
    import capward_reaper as reaper

    policy = _policy(namespace, selector, min_age, limit)
    with ExitStack() as stack:
        cluster = stack.enter_context(_cluster(kubeconfig, context, in_cluster=in_cluster))
        mesh = stack.enter_context(reaper.Collector.discover()) if sink == "mesh" else None
        report = reaper.plan(policy, inventory=cluster, credential_source=cluster, history=mesh)
    _print_plan(report)


@app.command()
def apply(
    namespace: Namespace,
    selector: Selector,
    min_age: MinAge = "24h",
    limit: Limit = 100,
    in_cluster: InCluster = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    sink: Sink = "jsonl",
    events: Annotated[
        Path | None,
        typer.Option(help="Append the JSON lines to a file, or - for stdout. Default: stderr."),
    ] = None,
) -> None:
    """Delete the expired Pods. Needs --in-cluster, or --kubeconfig with --context."""
    import capward_reaper as reaper

    policy = _policy(namespace, selector, min_age, limit)
    if not (in_cluster or (kubeconfig and context)):
        raise InputError(
            "apply never uses the current context. "
            "Give --in-cluster, or both --kubeconfig FILE and --context NAME."
        )
    if events and sink == "mesh":
        raise InputError("--events is for --sink jsonl. With --sink mesh, the mesh keeps them.")
    with ExitStack() as stack:
        cluster = stack.enter_context(_cluster(kubeconfig, context, in_cluster=in_cluster))
        mesh = stack.enter_context(reaper.Collector.discover()) if sink == "mesh" else None
        report = reaper.apply(
            policy,
            inventory=cluster,
            deleter=cluster,
            credential_source=cluster,
            publisher=reaper.AcknowledgedPublisher(mesh)
            if mesh
            else reaper.JsonLinesPublisher(stack.enter_context(_event_stream(events))),
            history=mesh,
        )
    try:
        _print_apply(report)
    except OSError:  # a closed pipe must not turn a failed run into exit code 0
        if not report.failure:
            raise
    if report.failure:
        raise typer.Exit(exits.REFUSED)


@app.command()
def render(
    namespace: Namespace,
    selector: Selector,
    min_age: MinAge = "24h",
    limit: Limit = 100,
    deletes: Annotated[bool, typer.Option("--apply", help="Delete, instead of planning.")] = False,
    name: Annotated[str | None, typer.Option(help="Default: capward-reaper.")] = None,
    image: Annotated[str | None, typer.Option(help="Built from deploy/Dockerfile.")] = None,
    schedule: Annotated[str | None, typer.Option(help="A cron schedule. Default: hourly.")] = None,
    mesh_url: Annotated[str | None, typer.Option(help="Keep evidence in this mesh.")] = None,
    key_secret: Annotated[
        str | None, typer.Option(help="The Secret whose api-key opens the mesh. Default: --name.")
    ] = None,
    mesh_ca: Annotated[bool, typer.Option("--mesh-ca", help="Trust that Secret's ca.crt.")] = False,
) -> None:
    """Print a CronJob with its RBAC, for kubectl apply. It only plans, unless --apply."""
    from capward_reaper import manifests

    given = {"name": name, "image": image, "schedule": schedule}
    items = manifests.render(
        _policy(namespace, selector, min_age, limit),
        apply=deletes,
        mesh_url=mesh_url,
        key_secret=key_secret,
        mesh_ca=mesh_ca,
        **{key: value for key, value in given.items() if value is not None},
    )
    print_manifests(items)


def _print_pods(report: "PlanReport | ApplyReport", results: dict[str, tuple[str, str]]) -> None:
    """`results` replaces the planned action and reason of the Pods that it names."""
    output.result(msgspec.to_builtins(report))
    rows = []
    for each in report.pods:
        result = results.get(each.pod.name, (each.action.value, each.reason.value))
        rows.append((each.pod.name, each.phase, msgspec.to_builtins(each.finished_at), *result))
    empty = f"No Pod in {report.policy.namespace} matches {report.policy.selector}."
    output.table(("pod", "phase", "finished", "action", "reason"), rows, empty)
    for intent in report.earlier_intents or ():
        output.say(
            f"Run {intent.run_id} meant to delete {intent.pod.name} and stored no outcome. "
            f"That Pod was {intent.presence} when this run began."
        )
    if report.more_earlier_intents:
        output.say("There are older ones. See `capward evidence incomplete`.")


def _print_plan(report: "PlanReport") -> None:
    _print_pods(report, {})
    counts = Counter(each.action.value for each in report.pods)
    context = report.credentials and report.credentials.context
    output.say(
        f"Would delete {counts['delete']}, keep {counts['keep']} and leave {counts['doubtful']} "
        f"doubtful, in {f'context {context}' if context else 'this cluster'}."
    )


def _print_apply(report: "ApplyReport") -> None:
    results = {pod.name: ("not_attempted", "the run stopped") for pod in report.not_attempted}
    for each in report.deletions:
        results[each.pod.name] = (each.outcome.value, each.detail or "expired")
    _print_pods(report, results)
    counts = Counter(result for result, _ in results.values())
    output.record(
        {
            "status": report.status,
            "outcomes": " ".join(f"{name}={count}" for name, count in sorted(counts.items())),
            "evidence": f"{report.evidence_status}, {report.evidence_durability}",
            "context": report.credentials.context or "in cluster",
            "operation": report.operation_id,
            "run": report.run_id,
        }
    )
    if report.failure:
        output.hint(f"{report.failure.code}: {report.failure.message}")
