"""The JSON Schemas of events and reports. `deploy/dev generate` rewrites the files here."""

import json
from pathlib import Path
from typing import Any, Final

import msgspec

from capward_reaper.core.events import AnyEvent
from capward_reaper.core.records import ApplyReport, PlanReport

FOLDER: Final = Path(__file__).parent
TYPES: Final[dict[str, Any]] = {
    "event": AnyEvent,
    "plan-report": PlanReport,
    "apply-report": ApplyReport,
}


def generate(name: str) -> str:
    """Unknown members are allowed, so that old readers accept later additions."""
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"Pod {name}"}
    return json.dumps(head | msgspec.json.schema(TYPES[name]), indent=2) + "\n"


def write() -> None:
    for name in TYPES:
        (FOLDER / f"{name}.schema.json").write_text(generate(name))
