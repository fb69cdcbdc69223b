"""Which facts a compiled rule reads.

CEL lets `missing == 1 || true` hold, and `null != 'off'` too. A missing fact must never allow,
so the facts that a rule names are looked up before it runs. The library shows its syntax tree
only as a serialized `cel.expr.CheckedExpr`, whose field numbers are below.
"""

from collections.abc import Iterator
from typing import Any, Final

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

Path = tuple[str, ...]  # a variable, and then keys

_ANY_VALUE, _ROOT = 2, 4
_CONSTANT, _NAME, _SELECT, _CALL, _LIST, _MAP, _LOOP = range(3, 10)
_TEXT: Final = 6  # of a constant


def _fields(data: bytes) -> dict[int, list[Any]]:
    found: dict[int, list[Any]] = {}
    unknown: Any = UnknownFieldSet(Empty.FromString(data))
    for field in unknown:
        found.setdefault(field.field_number, []).append(field.data)
    return found


def _part(data: bytes, number: int) -> Any:
    return _fields(data).get(number, [b""])[0]


def _text(expression: bytes) -> str | None:
    constant = _fields(_part(expression, _CONSTANT))
    return constant[_TEXT][0].decode() if _TEXT in constant else None


def _path(expression: bytes, variables: frozenset[str]) -> Path | None:
    """For `node.a['b']` and the like."""
    fields = _fields(expression)
    if _NAME in fields:
        name = _part(fields[_NAME][0], 1).decode().lstrip(".")
        return (name,) if name in variables else None
    if _SELECT in fields:
        select = _fields(fields[_SELECT][0])
        parent = None if 3 in select else _path(select[1][0], variables)
        return parent and (*parent, select[2][0].decode())
    call = _fields(_part(expression, _CALL))
    if call.get(2) == [b"_[_]"] and (key := _text(call[3][1])) is not None:
        parent = _path(call[3][0], variables)
        return parent and (*parent, key)
    return None


def _walk(expression: bytes, variables: frozenset[str]) -> Iterator[tuple[Path, bool]]:
    """Each path, and whether the rule only asks if it is there."""
    if path := _path(expression, variables):
        yield path, False
        return
    fields, children = _fields(expression), []
    if _SELECT in fields:
        select = _fields(fields[_SELECT][0])
        if parent := _path(select[1][0], variables):  # has(parent.key)
            yield (*parent, select[2][0].decode()), True
        else:
            children = select[1]
    elif _CALL in fields:
        call = _fields(fields[_CALL][0])
        children = [*call.get(1, ()), *call.get(3, ())]
        key = _text(children[0]) if call[2] == [b"@in"] else None
        if key is not None and (parent := _path(children[1], variables)):
            yield parent, False  # a list, or a map that may lack the key
            yield (*parent, key), True
            return
    elif _LIST in fields:
        children = _fields(fields[_LIST][0]).get(1, [])
    elif _MAP in fields:
        entries = map(_fields, _fields(fields[_MAP][0]).get(2, ()))
        children = [
            each for entry in entries for number in (3, 4) for each in entry.get(number, ())
        ]
    elif _LOOP in fields:
        loop = _fields(fields[_LOOP][0])
        inner = variables - {name.decode() for number in (1, 8) for name in loop.get(number, ())}
        for number in (5, 6):
            yield from _walk(loop[number][0], inner)
        children = loop[2]
    for child in children:
        yield from _walk(child, variables)


def read_by(serialized: bytes, variables: frozenset[str]) -> tuple[list[Path], list[Path]]:
    """The paths that must have a value, and those that the rule tests with `has` or `in`."""
    found = list(_walk(_part(_part(serialized, _ANY_VALUE), _ROOT), variables))
    tested = {path for path, is_test in found if is_test}
    read = {path for path, _ in found}
    optional = {path for path in read if any(path[: len(each)] == each for each in tested)}
    return sorted(read - optional), sorted(optional)
