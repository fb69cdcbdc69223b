"""The ways in which a new schema may refuse what the old one took.

It errs on the side of reporting. Where it cannot tell, the kind is `changed`.
"""

from collections.abc import Iterator
from typing import Any, Final

import msgspec

from capward.mesh.schemas.compiler import json_pointer, shortened
from capward_registry.rules.state import same

Path = tuple[str | int, ...]
Found = Iterator[tuple[str, Path, str]]  # kind, location, message

_FLOORS: Final = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_CEILINGS: Final = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_OPAQUE: Final = (
    *("$ref", "$dynamicRef", "$recursiveRef", "$schema", "pattern", "multipleOf", "uniqueItems"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contains", "minContains"),
    *("maxContains", "prefixItems", "additionalItems", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
# Taking these away hands what they covered to another keyword, which may be stricter.
# Up to draft 7, `$ref` hides the keywords beside it.
_UNSAFE_TO_REMOVE: Final = ("patternProperties", "prefixItems", "$ref", "$schema")
_TYPES: Final = frozenset({"null", "boolean", "object", "array", "number", "integer", "string"})


def incompatibilities(old: Any, new: Any) -> list[tuple[str, str, str]]:
    return [(kind, json_pointer(at), shortened(text)) for kind, at, text in _compare(old, new, ())]


def _shown(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _compare(old: Any, new: Any, at: Path) -> Found:
    if old is False or new is True or same(old, new):
        return
    if new is False:
        yield "value_forbidden", at, "no value is allowed here any more"
    elif isinstance(new, dict) and (old is True or isinstance(old, dict)):
        old = {} if old is True else old
        yield from _values(old, new, at)
        yield from _bounds(old, new, at)
        yield from _members(old, new, at)
        if "items" in new:
            yield from _compare(old.get("items", True), new["items"], (*at, "items"))
        for keyword in _OPAQUE:
            relevant = keyword in new or keyword in _UNSAFE_TO_REMOVE
            if relevant and not same(old.get(keyword), new.get(keyword)):
                verb = "was added" if keyword not in old else "differs"
                kind = "pattern_changed" if keyword == "pattern" else "changed"
                yield kind, (*at, keyword), f"{keyword} {verb}, which may refuse more"
        for keyword in ("$defs", "definitions"):
            yield from _definitions(old.get(keyword, {}), new.get(keyword, {}), (*at, keyword))
    else:
        yield "changed", at, "this part differs, which may refuse more"


def _definitions(old: Any, new: Any, at: Path) -> Found:
    try:
        for name in sorted(old.keys() & new.keys()):
            yield from _compare(old[name], new[name], (*at, name))
    except (AttributeError, TypeError):  # each draft validates only one of the two keywords
        if not same(old, new):
            yield "changed", at, "this part differs, which may refuse more"


def _types(schema: dict[str, Any]) -> set[str]:
    written = schema.get("type", _TYPES)
    found = {written} if isinstance(written, str) else set(written)
    return found | ({"integer"} if "number" in found else set())


def _choices(schema: dict[str, Any]) -> list[Any] | None:
    listed = schema.get("enum")
    if "const" not in schema:
        return listed
    return [schema["const"]] * (listed is None or any(same(schema["const"], v) for v in listed))


def _values(old: dict[str, Any], new: dict[str, Any], at: Path) -> Found:
    if lost := sorted(_types(old) - _types(new)):
        yield "type_narrowed", (*at, "type"), f"it no longer takes {', '.join(lost)}"
    before, after = _choices(old), _choices(new)
    where = (*at, "const" if "const" in new else "enum")
    if after is not None and before is None:
        yield "enum_narrowed", where, f"it now takes only {_shown(after)}"
    elif after is not None and before is not None:
        kept = set(map(_shown, after))
        if gone := [value for value in before if _shown(value) not in kept]:
            yield "enum_narrowed", where, f"it no longer takes {_shown(gone)}"


def _bounds(old: dict[str, Any], new: dict[str, Any], at: Path) -> Found:
    for keyword in (*_FLOORS, *_CEILINGS):
        if (after := new.get(keyword)) is None or after is False:
            continue
        before = old.get(keyword)
        if before is None:
            yield "bound_tightened", (*at, keyword), f"{keyword} {_shown(after)} is new"
        elif after > before if keyword in _FLOORS or after is True else after < before:
            yield "bound_tightened", (*at, keyword), f"{keyword} went from {before} to {after}"


def _members(old: dict[str, Any], new: dict[str, Any], at: Path) -> Found:
    for name in new.get("required", ()):
        if name not in old.get("required", ()):
            yield "required_added", (*at, "required"), f"property {_shown(name)} is now required"
    before, after = old.get("properties", {}), new.get("properties", {})
    rest_before, rest_after = (each.get("additionalProperties", True) for each in (old, new))
    if rest_after is False and rest_before is not False:
        yield "properties_closed", (*at, "additionalProperties"), "other properties are now refused"
    else:
        yield from _compare(rest_before, rest_after, (*at, "additionalProperties"))
    for name in before | after:
        where = (*at, "properties", name)
        if name not in after and rest_after is False and before[name] is not False:
            yield "property_removed", where, f"property {_shown(name)} is no longer allowed"
        elif name in before:
            yield from _compare(before[name], after.get(name, rest_after), where)
        elif any(
            _compare((old.get("patternProperties") and True) or rest_before, after[name], where)
        ):
            yield "property_constrained", where, f"property {_shown(name)} was free, and is not now"
