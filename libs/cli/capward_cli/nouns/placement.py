"""`capward placement`."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import typer

from capward.errors import RefusedError
from capward.mesh.base.times import now_ms
from capward.mesh.policy.records import Placement, PlacementMode, Policy, Profile
from capward.mesh.protocol import documents, subjects
from capward.mesh.protocol.documents import DocumentError
from capward_cli import exits, files, output
from capward_cli.api import Api, segment
from capward_cli.arguments import pairs, seconds_of
from capward_cli.exits import InputError

T = TypeVar("T")

app = typer.Typer(help="Placement policies and node evidence. Experimental.")

_LAB = "Profile lab-simulated: mock evidence counts, so this is no real enforcement."


def _read(path: Path, kind: type[T], what: str) -> T:
    data, name = files.read(path)
    try:
        found = msgspec.convert(documents.load(data, name), kind)
        msgspec.json.encode(found)
        return found
    except UnicodeError:
        raise DocumentError(name, "has a \\u escape that is only half of a character") from None
    except RecursionError:
        raise DocumentError(name, "nests too deeply") from None
    except msgspec.ValidationError as error:
        raise DocumentError(name, f"is not {what}: {error}") from None


def _reasons(decision: dict[str, Any]) -> list[str]:
    return [f"  {output.refusal(reason)}" for reason in decision["reasons"]]


@app.command()
def check(
    policy: Annotated[Path, typer.Option(help="A policy, in YAML or JSON.")],
    evidence: Annotated[Path, typer.Option(help="A node's evidence; - for standard input.")],
    profile: Profile = "production",
    node_uid: Annotated[str, typer.Option(help="The UID that the node is known by.")] = "",
    incarnation: Annotated[str, typer.Option(help="The incarnation it is known by.")] = "",
    at: Annotated[str, typer.Option(help="Judge as of this RFC 3339 time.")] = "",
) -> None:
    """Judge evidence against a policy, without a mesh. Exits 0 only for allow."""
    from capward.mesh.edge.placement import Candidate, NodeEvidence
    from capward_evaluator.decisions import Observation, decide, moment_of
    from capward_evaluator.rules import compiled

    written, seen = _read(policy, Policy, "a policy"), _read(evidence, NodeEvidence, "evidence")
    if (moment := moment_of(at) if at else now_ms()) is None:
        raise InputError("--at is not a time such as 2026-01-31T12:00:00Z")
    try:
        rules = compiled(written)
    except RefusedError as error:
        raise DocumentError(str(policy), f"cannot be used: {error.message}") from None
    settings = Placement("enforce", profile)
    asked = Candidate(seen.node, node_uid, incarnation)
    decision = msgspec.to_builtins(decide(rules, Observation(seen), asked, settings, moment))
    output.result(decision, f"{decision['verdict']} (profile {profile})", *_reasons(decision))
    if decision["verdict"] != "allow":
        raise typer.Exit(exits.REFUSED)


@app.command()
def add(file: Annotated[Path, typer.Argument(help="A policy, in YAML or JSON.")]) -> None:
    """Compile and register a policy, or replace the one of that name."""
    policy = _read(file, Policy, "a policy")
    with Api.discover() as api:
        stored = api.post("/placement/policies", policy)
    output.result(stored, f"Registered policy {policy.name}.")


@app.command("list")
def list_policies() -> None:
    """List policies."""
    with Api.discover() as api:
        found = api.get("/placement/policies")["items"]
    columns = ("name", "accepted_sources", "max_age_seconds", "node", "device")
    empty = "No policies yet. Register one with `capward placement add FILE`."
    output.listing(found, columns, empty)


@app.command()
def remove(name: Annotated[str, typer.Argument()]) -> None:
    """Remove a policy that no topic names."""
    with Api.discover() as api:
        api.delete(f"/placement/policies/{segment(name)}")
    output.result({"name": name}, f"Removed policy {name}.")


@app.command()
def settings(
    mode: Annotated[
        PlacementMode | None, typer.Option(help="Observe records; enforce blocks.")
    ] = None,
    profile: Annotated[Profile | None, typer.Option(help="Only the lab accepts mock.")] = None,
) -> None:
    """Show the mesh's mode and profile, or change them."""
    with Api.discover() as api:
        if mode or profile:
            found = api.put("/placement/settings", {"mode": mode, "profile": profile})
        else:
            found = api.get("/placement/settings")
    output.show(found)
    if found["profile"] == "lab-simulated":
        output.hint(_LAB)


@app.command()
def nodes() -> None:
    """Show each node that has evidence, with every policy's verdict and reasons."""
    with Api.discover() as api:
        found = api.get("/placement/nodes")
    output.result(found)
    for each in found["items"]:
        evidence = each["evidence"]
        output.say(f"{each['node']}: {evidence['source']}, observed {evidence['observed_at']}")
        for decision in each["decisions"]:
            output.say(f" policy {decision['policy']}: {decision['verdict']}", *_reasons(decision))
    if not found["items"]:
        output.say("No node has reported. Run `capward placement collect inventory` on one.")
    if found["profile"] == "lab-simulated":
        output.hint(_LAB)


@app.command()
def forget(node: Annotated[str, typer.Argument()]) -> None:
    """Remove the evidence of a node that is gone."""
    with Api.discover() as api:
        api.delete(f"/placement/nodes/{segment(node)}")
    output.result({"node": node}, f"Forgot {node}.")


@app.command()
def collect(
    source: Annotated[Literal["inventory", "mock"], typer.Argument()],
    every: Annotated[str, typer.Option(help="Go on, with this pause, such as 30s.")] = "",
    fact: Annotated[list[str] | None, typer.Option(help="NAME=VALUE. Repeatable.")] = None,
    node_uid: Annotated[str, typer.Option(help="Its Kubernetes Node's UID.")] = "",
    template: Annotated[Path | None, typer.Option(help="For mock: evidence to repeat.")] = None,
    print_as: Annotated[
        str, typer.Option("--print", metavar="NODE", help="Print it as this node's; send nothing.")
    ] = "",
) -> None:
    """Report this node's evidence, as CAPWARD_WORKER_ID with CAPWARD_WORKER_TOKEN."""
    from capward.mesh.edge.placement import NodeEvidence
    from capward_cli import collectors

    if template and source != "mock":
        raise InputError("--template goes with mock")
    try:
        msgspec.json.encode((fact, node_uid, print_as))
    except UnicodeError:
        raise InputError("an argument is not UTF-8 text") from None
    stated, pause = pairs(fact, "--fact"), seconds_of(every, "--every") if every else 0
    made_up = _read(template, NodeEvidence, "evidence") if template else collectors.SAMPLE

    def observe() -> NodeEvidence:
        mocked = source == "mock"
        seen = collectors.mock(made_up, stated) if mocked else collectors.inventory(stated)
        return msgspec.structs.replace(seen, node=print_as, node_uid=node_uid or seen.node_uid)

    if print_as:
        return output.json(msgspec.to_builtins(observe()))
    from capward_cli.nodes import agent_loop
    from capward_link.agent import Ask

    async def report(ask: Ask) -> None:
        await ask(subjects.NODE_EVIDENCE, seen := observe())
        if not pause:
            line = f"Reported as {source}, incarnation {seen.incarnation}."
            output.result(msgspec.to_builtins(seen), line)

    return agent_loop.run(report, pause)
