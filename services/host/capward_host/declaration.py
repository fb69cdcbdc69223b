"""The declaration format, and `parse`: bytes to a declaration, or to every fault. No I/O."""

import base64
import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

from capward_host.faults import Code, Fault, RefusedError, quoted, refusal

VERSION: Final = 1
MAX_BYTES: Final = 16 * 1024 * 1024
MAX_RESOURCES: Final = 10_000
MAX_SERIAL: Final = 2**53 - 1  # exact in every JSON reader
MAX_ACCOUNT: Final = 2**32 - 2  # one more means "unchanged" to chown
PATH_CHARS: Final = 1024
PART_BYTES: Final = 255

FILE: Final = "file"
DIRECTORY: Final = "directory"
SERVICE: Final = "service"


class PathResource(NamedTuple):
    id: str
    type: str  # FILE or DIRECTORY
    path: str
    mode: int
    owner: str | int | None
    group: str | int | None
    content: bytes

    def __repr__(self) -> str:
        return f"<{self.type} {self.id} at {self.path}>"


class Service(NamedTuple):
    id: str
    type: str
    unit: str
    running: bool
    enabled: bool | None  # None leaves it as it is
    restart_on: tuple[str, ...]


class Declaration(NamedTuple):
    host: str
    serial: int
    digest: str  # of the bytes as they were given
    resources: tuple[PathResource | Service, ...]


class _Repeating(dict[str, Any]):
    """An object that named some keys more than once."""

    repeated: list[str]


Rule = tuple[Callable[[Any], object], str]


def _text(pattern: str) -> Callable[[Any], object]:
    matches = re.compile(pattern).fullmatch
    return lambda value: isinstance(value, str) and matches(value)


def _whole(value: Any, most: int) -> bool:
    """As in JSON Schema, 3.0 is whole and true is not."""
    return type(value) in (int, float) and 0 <= value <= most and value == int(value)


_is_id: Final = _text(r"[A-Za-z0-9_][A-Za-z0-9_.:@/+-]{0,127}")
_is_account: Final = _text(r"[0-9]{1,9}|[A-Za-z_][A-Za-z0-9_.-]{0,63}")
_is_base64: Final = _text(r"[A-Za-z0-9+/]*={0,2}")
_is_path: Final = _text(r"(?:/(?!\.\.?(?:/|\Z))[^/\x00-\x1f\x7f\ud800-\udfff]+)+")

_ID: Final[Rule] = (_is_id, "1 to 128 letters, digits and _.:@/+-, starting with none of .:@/+-")
_ACCOUNT: Final[Rule] = (
    lambda value: _is_account(value) or _whole(value, MAX_ACCOUNT),
    "a name or a number",
)
_COMMON: Final[dict[str, Rule]] = {"id": _ID, "type": (bool, "")}
_PLACED: Final[dict[str, Rule]] = _COMMON | {
    "path": (lambda value: isinstance(value, str), "text"),
    "mode": (_text("[0-7]{3,4}"), 'octal digits in quotes, such as "0644"'),
    "owner": _ACCOUNT,
    "group": _ACCOUNT,
}
_FIELDS: Final[dict[str, dict[str, Rule]]] = {
    DIRECTORY: _PLACED,
    FILE: _PLACED
    | {
        "content": (_text(r"[^\ud800-\udfff]*"), "Unicode text"),
        "content_base64": (
            lambda value: _is_base64(value) and len(value) % 4 == 0,
            "padded Base64 on one line",
        ),
    },
    SERVICE: _COMMON
    | {
        "unit": (
            _text(r"[A-Za-z0-9_][A-Za-z0-9_.:@\\-]{0,240}\.(?:service|socket|timer|path)"),
            "a unit's full name, ending in .service, .socket, .timer or .path",
        ),
        "state": (lambda value: value in ("running", "stopped"), '"running" or "stopped"'),
        "enabled": (lambda value: isinstance(value, bool), "true or false"),
        "restart_on": (
            lambda value: isinstance(value, list) and all(map(_is_id, value)),
            "a list of resource ids",
        ),
    },
}
_REQUIRED: Final = {
    DIRECTORY: ("id", "path"),
    FILE: ("id", "path"),
    SERVICE: ("id", "unit", "state"),
}
_TOP: Final[dict[str, Rule]] = {
    "version": (bool, ""),
    "host": _ID,
    "serial": (lambda value: _whole(value, MAX_SERIAL), f"a whole number from 0 to {MAX_SERIAL}"),
    "resources": (lambda value: isinstance(value, list), "a list"),
}


def parse(data: bytes, identity: str | None = None) -> Declaration:
    """Raise RefusedError with every fault. With an identity, another host's name is one."""
    document = _load(data)
    version = document.get("version")
    if not _whole(version, VERSION) or version != VERSION:
        # Nothing can be said about the fields of a version that this host does not know.
        raise refusal(Code.UNKNOWN_VERSION, f"'version' must be the number {VERSION}")
    faults = [Fault(*found) for found in _field_faults(document, _TOP, tuple(_TOP))]
    host, listed = document.get("host"), document.get("resources")
    if identity is not None and isinstance(host, str) and host != identity:
        message = f"this is for {quoted(host)}, and this host is {quoted(identity)}"
        faults.append(Fault(Code.WRONG_HOST, message))
    if isinstance(listed, list):
        faults += _list_faults(listed)
    serial = int(document["serial"]) if _whole(document.get("serial"), MAX_SERIAL) else None
    if faults or serial is None:
        raise RefusedError(faults, serial)
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    return Declaration(
        document["host"], serial, digest, tuple(map(_resource, document["resources"]))
    )


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        members = _Repeating(pairs)
        members.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]
    return members


def _load(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise refusal(Code.TOO_LARGE, f"a declaration is at most {MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(data, object_pairs_hook=_members)
    except json.JSONDecodeError as error:
        cause = f"{error.msg}: line {error.lineno}, column {error.colno}"
        raise refusal(Code.NOT_JSON, f"this is not strict JSON ({cause})") from None
    except UnicodeDecodeError:
        raise refusal(Code.NOT_JSON, "this is not UTF-8 text. Save it as UTF-8.") from None
    except (RecursionError, ValueError):
        raise refusal(Code.NOT_JSON, "this nests too deeply, or a number is too long") from None
    if not isinstance(document, dict):
        raise refusal(Code.BAD_VALUE, "a declaration is a JSON object")
    return document


def _field_faults(
    members: dict[str, Any], rules: dict[str, Rule], required: tuple[str, ...]
) -> Iterator[tuple[Code, str]]:
    for key in getattr(members, "repeated", ()):
        yield Code.DUPLICATE, f"the key {quoted(key)} is given twice"
    for key in required:
        if key not in members:
            yield Code.MISSING_FIELD, f"{key!r} is missing"
    for key, value in members.items():
        if key not in rules:
            yield Code.UNKNOWN_FIELD, f"{quoted(key)} is not one of {', '.join(rules)}"
        elif not rules[key][0](value):
            yield Code.BAD_VALUE, f"{key!r} must be {rules[key][1]}"


def _resource_faults(item: Any) -> Iterator[tuple[Code, str]]:
    if not isinstance(item, dict):
        yield Code.BAD_VALUE, "a resource is a JSON object"
        return
    kind = item.get("type")
    if not isinstance(kind, str) or kind not in _FIELDS:
        given = f", not {quoted(kind)}" if isinstance(kind, str) else ""
        yield Code.UNKNOWN_TYPE, f"'type' must be file, directory or service{given}"
        return
    yield from _field_faults(item, _FIELDS[kind], _REQUIRED[kind])
    if kind == FILE and ("content" in item) == ("content_base64" in item):
        code = Code.BAD_VALUE if "content" in item else Code.MISSING_FIELD
        yield code, "a file has either 'content' or 'content_base64'"
    if kind == SERVICE or not isinstance(path := item.get("path"), str):
        return
    if len(path) > PATH_CHARS:
        yield Code.BAD_PATH, f"a path has at most {PATH_CHARS} characters"
    elif not _is_path(path):
        rule = "start with /, and have no empty, '.' or '..' part and no control character"
        yield Code.BAD_PATH, f"{quoted(path)} must {rule}"
    elif max(map(len, path.encode().split(b"/"))) > PART_BYTES:
        yield Code.BAD_PATH, f"a part of a path has at most {PART_BYTES} bytes"


def _list_faults(listed: list[Any]) -> Iterator[Fault]:
    if len(listed) > MAX_RESOURCES:
        yield Fault(Code.TOO_LARGE, f"{len(listed)} resources; the most is {MAX_RESOURCES}")
        return
    objects = [item if isinstance(item, dict) else {} for item in listed]
    names = [item["id"] if _is_id(item.get("id")) else None for item in objects]
    known = set(names)
    first: dict[tuple[str, str], int] = {}
    for position, item in enumerate(objects):
        found = list(_resource_faults(listed[position]))
        for key in ("id", "path", "unit"):
            if isinstance(value := item.get(key), str):
                earlier = first.setdefault((key, value), position)
                if earlier != position:
                    other = (key != "id" and names[earlier]) or f"resources[{earlier}]"
                    found.append((Code.DUPLICATE, f"{other} has the {key} {quoted(value)} too"))
        if isinstance(watched := item.get("restart_on"), list):
            found += [
                (Code.UNKNOWN_ID, f"'restart_on' names {name!r}, which is not declared")
                for name in watched
                if _is_id(name) and name not in known
            ]
        for code, message in found:
            yield Fault(code, message, names[position], position)


def _account(value: str | float | None) -> str | int | None:
    if value is None or (isinstance(value, str) and not value.isdecimal()):
        return value
    return int(value)


def _resource(item: dict[str, Any]) -> PathResource | Service:
    kind = item["type"]
    if kind == SERVICE:
        running, watched = item["state"] == "running", tuple(item.get("restart_on", ()))
        return Service(item["id"], kind, item["unit"], running, item.get("enabled"), watched)
    return PathResource(
        item["id"],
        kind,
        item["path"],
        int(item.get("mode", "644" if kind == FILE else "755"), 8),
        _account(item.get("owner")),
        _account(item.get("group")),
        item.get("content", "").encode() or base64.b64decode(item.get("content_base64", "")),
    )
