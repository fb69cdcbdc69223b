"""How two declarations differ, in words that hold no file's content."""

import json
from collections.abc import Iterator
from typing import Any


def _by_id(declaration: bytes) -> dict[str, dict[str, Any]]:
    try:
        listed = json.loads(declaration).get("resources")
    except (ValueError, RecursionError):  # none yet; and the API stores what a host would refuse
        return {}
    items = listed if isinstance(listed, list) else []
    return {str(item.get("id")): item for item in items if isinstance(item, dict)}


def between(stored: bytes, wanted: bytes) -> Iterator[dict[str, Any]]:
    old, new = _by_id(stored), _by_id(wanted)

    def change(action: str, item: dict[str, Any], fields: list[str]) -> dict[str, Any]:
        target = item.get("path") or item.get("unit")
        return {"action": action, "id": item.get("id"), "target": target, "fields": fields}

    yield from (change("remove", old[name], []) for name in reversed(old) if name not in new)
    kept = [name for name in old if name in new]
    was_at = dict(zip((name for name in new if name in old), kept, strict=True))
    for name, item in new.items():
        if (before := old.get(name)) is None:
            yield change("add", item, [])
        elif fields := sorted(key for key in {*before, *item} if before.get(key) != item.get(key)):
            yield change("change", item, fields)
        elif was_at[name] != name:
            yield change("reorder", item, [])
