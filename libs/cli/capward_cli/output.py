"""Printing. Results go to standard output, and remarks to standard error.

Much of what is printed was written by workers and submitters. It stays text: no markup is
read, and a character that a terminal would act on is shown as its escape.
"""

import json as stdlib_json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TextIO

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, errors too.")]


def inert(text: str) -> str:
    """One line, without control characters."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(line: str = "") -> None:
    _write(sys.stdout, inert(line))


def note(line: str) -> None:
    _write(sys.stderr, inert(line))


def json(value: Any) -> None:
    """In ASCII, so that it is inert and reads the same in every locale."""
    indent = 2 if sys.stdout.isatty() else None
    _write(sys.stdout, stdlib_json.dumps(value, indent=indent))


def result(value: Any, as_json: bool, line: str) -> None:
    if as_json:
        json(value)
    else:
        say(line)


def show(fields: Mapping[str, Any], as_json: bool) -> None:
    (json if as_json else record)(fields)


def listing(
    items: Sequence[Mapping[str, Any]], as_json: bool, columns: Sequence[str], empty: str = ""
) -> None:
    if as_json:
        json({"items": items})
    else:
        headings = [name.replace("_", " ") for name in columns]
        table(headings, ([item.get(name) for name in columns] for item in items), empty)


def warning(value: Mapping[str, Any]) -> None:
    would = "" if value["code"] == "topic_deprecated" else "enforce would reject this: "
    note(f"warning: {would}{refusal(value)}")
    for each in value.get("violations", ()):
        note(f"  {violation(each)}")


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]], empty: str = "") -> None:
    """One line per row, never wrapped or cut, so that ids can be copied and searched for."""
    lines = [[inert(cell(value)) for value in row] for row in rows]
    if not lines:
        say(empty)
        return
    lines.insert(0, [heading.upper() for heading in headings])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())


def record(fields: Mapping[str, Any]) -> None:
    """One line for each field that has a value."""
    shown = {name: value for name, value in fields.items() if value not in (None, "", [], {})}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        say(f"{name.ljust(width)}  {cell(value)}")


def cell(value: Any) -> str:
    if value in (None, "", [], {}):
        return "-"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ",".join(value)
    return value if isinstance(value, str) else compact(value)


def compact(value: Any) -> str:
    """JSON on one line. It is still JSON after `inert`."""
    text = stdlib_json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else stdlib_json.dumps(value)


def refusal(value: Mapping[str, Any]) -> str:
    return f"{value['code']}: {value['message']}"


def violation(value: Mapping[str, Any]) -> str:
    return f"{value['path']} ({value['rule']}): {value['message']}"


def _write(stream: TextIO, line: str) -> None:
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
