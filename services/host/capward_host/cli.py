"""The `capward-host` command."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NoReturn, TextIO

from capward_host import commands
from capward_host.commands import Report
from capward_host.declaration import MAX_BYTES
from capward_host.faults import Code, Fault, RefusedError, refusal

DONE: Final = 0
FAILED: Final = 1
REFUSED: Final = 2
INTERRUPTED: Final = 130

_COMMANDS: Final = {
    "plan": "Say what apply would do, and change nothing.",
    "apply": "Make the node match a declaration.",
    "status": "Show the last apply, and what the host owns.",
    "schema": "Print the JSON Schema of a declaration.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise refusal(Code.USAGE, f"{message}. See `{self.prog} --help`.")


def _given(text: str) -> str:
    if not text:  # an unset shell variable must not mean the current directory
        raise argparse.ArgumentTypeError("is empty")
    return text


def _parser() -> _Parser:
    about = (
        "Apply a declaration to this node. Exits 0 if applied, 1 if a step failed, 2 if refused."
    )
    parser = _Parser(prog="capward-host", description=about, allow_abbrev=False)
    choices = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _COMMANDS.items():
        add = choices.add_parser(
            name, help=purpose, description=purpose, allow_abbrev=False
        ).add_argument
        acts = name in ("plan", "apply")
        if acts:
            add("file", metavar="FILE", help="the declaration; - for standard input")
        if name != "schema":
            add("--root", type=_given, metavar="DIR", required=acts, help="what / stands for")
            add("--state", type=_given, metavar="DIR", required=True, help="the host's store")
        if acts:
            add("--identity", type=_given, metavar="NAME", help="refuse another host's declaration")
            add("--systemctl", metavar="PROGRAM", default="systemctl", help="default: from PATH")
        add("--json", action="store_true", help="print one JSON object, for errors too")
    return parser


def _read(name: str) -> bytes:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise refusal(Code.UNREADABLE, f"{name} cannot be read: {error.strerror}") from None


def _write(stream: TextIO, lines: Iterable[str]) -> None:
    """A reader that has gone, or a full disk under the log, does not change the exit code."""
    text = "".join(
        (line if line.isprintable() else ascii(line)[1:-1]) + "\n" for line in lines
    ).encode(stream.encoding, "backslashreplace")
    try:
        stream.write(text.decode(stream.encoding))
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _lines(report: Report) -> Iterator[str]:
    outcome, which = report["outcome"], f"serial {report['serial']} for {report['host']}"
    if report["command"] == "status":
        yield f"{outcome.capitalize()}{f': {which}' if report['host'] else ''}."
        if report["applied"] and outcome != "applied":
            yield f"The last applied is serial {report['applied']['serial']}."
        for owned in report["footprint"]:
            yield f"{owned['type']:9}  {owned['id']}  {owned['target']}"
        for unit in report["restarts_owed"]:
            yield f"The next apply restarts {unit}."
    else:
        for step in report["steps"]:
            detail = f"{'from ' * (step['action'] == 'move')}{step['detail']}"
            words = (f"{step['action']:7}", step["id"], step["target"], detail and f"({detail})")
            yield "  ".join(filter(None, words)).rstrip()
        if report["command"] == "plan":
            verb = "Would fail at" if report["faults"] else "Would apply"
        else:
            verb = "Failed at" if report["faults"] else "Applied"
        yield f"{verb} {which}: {report['changed']} changed, {report['unchanged']} unchanged."


def run(arguments: Sequence[str]) -> int:
    try:
        given = _parser().parse_args(arguments)
        if given.command == "schema":
            from importlib.resources import files

            schema = files("capward_host").joinpath("declaration.schema.json")
            _write(sys.stdout, schema.read_text("utf-8").splitlines())
            return DONE
        if given.command == "status":
            report = commands.status(given.state, given.root)
        else:
            report = commands.converge(
                given.command,
                _read(given.file),
                given.root,
                given.state,
                given.identity,
                given.systemctl,
                lambda stderr: _write(sys.stderr, stderr.splitlines()),
            )
    except RefusedError as error:
        named = arguments[0] if arguments and arguments[0] in _COMMANDS else None
        report = commands.refused(named, error)
    refused, faults = report["outcome"] == "refused", [str(Fault(**f)) for f in report["faults"]]
    if "--json" in arguments:
        _write(sys.stdout, [json.dumps(report)])
    elif refused:
        _write(sys.stderr, [*faults, "Refused. Nothing was touched."])
    else:
        _write(sys.stdout, _lines(report))
        _write(sys.stderr, faults)
    if refused:
        return REFUSED
    return FAILED if report["faults"] and report["command"] != "status" else DONE


def main() -> None:
    try:
        raise SystemExit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        _write(sys.stderr, ["Interrupted. The next apply goes on from here."])
        raise SystemExit(INTERRUPTED) from None
