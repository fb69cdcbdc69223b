"""`capward node`."""

import hashlib
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, Final

import msgspec
import typer

from capward.errors import Code, RefusedError
from capward.mesh.protocol import documents
from capward_cli import exits, files, output
from capward_cli.api import Api, segment
from capward_cli.arguments import OutFile, seconds_of
from capward_cli.exits import InputError
from capward_cli.nodes import changes

app = typer.Typer(help="Declare what stands on a node.")

HOST_FILE: Final = Path("capward-host.pyz")

FleetFile = Annotated[
    Path, typer.Option("--file", "-f", help="The fleet file, with a modules folder beside it.")
]
Nodes = Annotated[list[str], typer.Argument(help="Nodes of the fleet.", show_default=False)]


def _compile(file: Path, node: str, serial: int) -> bytes:
    """The node's declaration. Prints every fault and exits, if there are any."""
    from capward_cli.nodes import compiler, sources

    try:
        return compiler.compile_node(sources.read(file), node, serial)
    except sources.CompileError as error:
        code = Code.INVALID_REQUEST
        body = {"error": str(error), "code": code, "error_code": code, "faults": error.faults}
        output.result(body)
        for fault in error.faults:
            output.hint(f"error: {fault}")
        raise typer.Exit(exits.BAD_USAGE) from None


def _write(out: Path, data: bytes, mode: int) -> None:
    """Whole or not at all."""
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is not a regular file")
    target = out.resolve()
    with files.writing(out), tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        draft = Path(scratch, "draft")
        draft.write_bytes(data)
        draft.chmod(mode)
        draft.replace(target)
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    output.result({"file": str(out), "digest": digest}, f"Wrote {out} ({digest}).")


@app.command("compile")
def compile_(
    node: Annotated[str, typer.Argument(help="A node of the fleet.", show_default=False)],
    file: FleetFile = Path("fleet.yaml"),
    serial: Annotated[int, typer.Option(min=0, help="A host refuses to go back.")] = 1,
    out: OutFile = None,
) -> None:
    """Turn modules into one node's ordered declaration."""
    data = _compile(file, node, serial)
    if out is None:
        sys.stdout.write(data.decode())
    else:
        _write(out, data, 0o600)


@app.command("build-host")
def build_host(
    out: Annotated[Path, typer.Option("--out", "-o", help="A file to write.")] = HOST_FILE,
) -> None:
    """Write capward-host as one file that runs on a bare Python."""
    from capward_cli.nodes import bundle

    _write(out, bundle.build(), 0o755)


def _wanted(api: Api, file: Path, names: list[str]) -> list[dict[str, Any]]:
    """Each node's declaration, under the stored serial if that is all that would differ."""
    serials = {each["node"]: each["serial"] for each in api.get("/nodes")["items"]}
    found = []
    for node in dict.fromkeys(names):
        serial = serials.get(node, 0)
        stored = api.text(f"/nodes/{segment(node)}") if node in serials else b""
        data = _compile(file, node, serial)
        if changed := data != stored:
            data = _compile(file, node, serial + 1)
        about = {"node": node, "serial": serial + changed, "changed": changed}
        found.append(about | {"changes": list(changes.between(stored, data)), "data": data})
    return found


def _print_changes(nodes: list[dict[str, Any]], verb: str) -> None:
    output.result({"items": nodes})
    for each in nodes:
        state = verb if each["changed"] else "unchanged at"
        output.say(f"{each['node']}: {state} serial {each['serial']}")
        for change in each["changes"]:
            fields = f"  ({', '.join(change['fields'])})" if change["fields"] else ""
            output.say(f"  {change['action']:7}  {change['id']}  {change['target']}{fields}")


@app.command()
def plan(nodes: Nodes, file: FleetFile = Path("fleet.yaml")) -> None:
    """Say how the nodes' declarations would differ from those in the registry."""
    with Api.discover() as api:
        wanted = _wanted(api, file, nodes)
    for each in wanted:
        del each["data"]
    _print_changes(wanted, "would be")


@app.command()
def push(
    nodes: Nodes,
    file: FleetFile = Path("fleet.yaml"),
    serial: Annotated[int, typer.Option(min=0, help="In place of the next one.")] = 0,
) -> None:
    """Compile the nodes' declarations, and have the registry sign and store them."""
    with Api.discover() as api:
        wanted = _wanted(api, file, nodes)
        for each in wanted:
            data = each.pop("data")
            if serial:
                each |= {"serial": serial, "changed": True}
                data = _compile(file, each["node"], serial)
            each["digest"] = api.put(f"/nodes/{segment(each['node'])}", msgspec.Raw(data))["digest"]
    _print_changes(wanted, "pushed")


@app.command()
def status(
    nodes: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
) -> None:
    """Show how each node's declaration fared. Exits 1 unless all are applied."""
    with Api.discover() as api:
        found = [each for each in api.get("/nodes")["items"] if not nodes or each["node"] in nodes]
    if unknown := set(nodes or ()) - {each["node"] for each in found}:
        raise RefusedError(
            Code.NOT_FOUND, f"nothing has been pushed for {', '.join(sorted(unknown))}"
        )
    columns = ("node", "serial", "state", "applied_serial", "reported_at", "resource", "message")
    output.listing(found, columns, "No declarations yet. Run `capward node push NODE`.")
    if any(each["state"] != "applied" for each in found):
        raise typer.Exit(exits.REFUSED)


@app.command()
def forget(node: Annotated[str, typer.Argument()]) -> None:
    """Remove a node's declaration from the registry. The node keeps what it has."""
    with Api.discover() as api:
        api.delete(f"/nodes/{segment(node)}")
    output.result({"node": node}, f"Forgot {node}.")


@app.command()
def key() -> None:
    """Print the public key that link agents pin."""
    with Api.discover() as api:
        pem = api.text("/node-key").decode()
    output.result({"key": pem}, *pem.splitlines())


@app.command()
def link(
    node: Annotated[str, typer.Argument(help="This node. The host refuses any other's.")],
    key: Annotated[Path, typer.Option(help="From `capward node key`.")],
    root: Annotated[str, typer.Option(metavar="DIR", help="What / stands for.")],
    state: Annotated[str, typer.Option(metavar="DIR", help="The host's store.")],
    every: Annotated[str, typer.Option(help="How often to ask; 0 for once.")] = "5s",
    mend: Annotated[str, typer.Option(help="How often to look for drift.")] = "5m",
    host: Annotated[str, typer.Option(help="The host's command, such as one with sudo.")] = "",
) -> None:
    """Keep this node as declared, as CAPWARD_WORKER_ID with CAPWARD_WORKER_TOKEN."""
    from capward.mesh.protocol import signing
    from capward_cli.nodes import agent_loop
    from capward_link.agent import Agent, Ask
    from capward_link.host import Host

    for option, folder in (("--root", root), ("--state", state)):
        if not folder:  # an unset shell variable must not mean the current directory
            raise InputError(f"{option} is empty")
    text = documents.read_text(key)
    blocks = re.findall(r"-----BEGIN PUBLIC KEY-----[^-]+-----END PUBLIC KEY-----", text)
    if not (keys := list(filter(None, map(signing.public_key, blocks)))):
        raise InputError(f"{key} holds no P-256 public key. Write it with `capward node key`.")
    try:
        program = shlex.split(host) or [sys.executable, "-P", "-m", "capward_host"]
    except ValueError as error:
        raise InputError(f"--host is not a command: {error}") from None
    runner = Host(program, [f"--root={root}", f"--state={state}", f"--identity={node}"])
    pause, mend_seconds = seconds_of(every, "--every"), seconds_of(mend, "--mend")
    agent = Agent(keys, runner, mend_seconds)

    async def step(ask: Ask) -> None:
        if done := await agent.step(ask):
            why = ": ".join(filter(None, (done.code, done.resource, done.message)))
            line = f"serial {done.serial}: {done.state}, {why or f'{done.changed} changed'}"
            output.result(msgspec.to_builtins(done), line)
            if not pause and done.state != "applied":
                raise typer.Exit(exits.REFUSED)

    agent_loop.run(step, pause)
