"""Printing the changes that a declaration or an import makes to the registry."""

from collections import Counter
from typing import Any

from capward_cli import output


def show(answer: dict[str, Any], *, dry_run: bool) -> None:
    steps = answer["steps"]
    changed = any(step["action"] in ("create", "update", "remove") for step in steps)
    output.result(answer | {"changed": changed, "dry_run": dry_run})
    if rows := [step for step in steps if step["action"] != "unchanged" or step.get("note")]:
        columns = ("action", "type", "name", "note")
        output.table(columns, ([*map(row.get, columns)] for row in rows))
    totals = ", ".join(f"{n} {action}" for action, n in Counter(s["action"] for s in steps).items())
    verdict = (
        "Nothing to change" if not changed else "Nothing was changed yet" if dry_run else "Done"
    )
    output.say(f"{verdict}: {totals}." if totals else f"{verdict}.")
