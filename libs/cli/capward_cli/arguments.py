"""Options that several commands share."""

import math
from collections.abc import Iterable
from typing import Annotated

import typer

from capward_cli.exits import InputError

Limit = Annotated[int, typer.Option(min=1, help="The most to list.")]


def finite(seconds: float | None) -> float | None:
    """An option's callback. NaN passes any range check, and JSON would turn it into null."""
    if seconds is not None and not math.isfinite(seconds):
        raise typer.BadParameter("give a number of seconds")
    return seconds


def several(values: Iterable[str] | None) -> list[str] | None:
    """A repeatable option, each of which may also be a list with commas. None if not given."""
    if values is None:
        return None
    return [part.strip() for value in values for part in value.split(",") if part.strip()]


def pairs(values: Iterable[str] | None, what: str) -> dict[str, str]:
    found = {}
    for text in values or ():
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise InputError(f"{what} {text!r} is not NAME=VALUE")
        found[name] = value
    return found
