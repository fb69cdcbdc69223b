"""Reading a fleet: one file that names the nodes, and `modules/NAME.yaml` beside it."""

import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from capward.errors import CapwardError
from capward.mesh.protocol import documents
from capward.mesh.protocol.documents import DocumentError
from capward.mesh.protocol.names import quoted

VERSION: Final = "1"
SUFFIXES: Final = (".yaml", ".yml", ".json")
VALUE_NAME: Final = "[A-Za-z_][A-Za-z0-9_-]*"

_NAME: Final = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_LISTS: Final = ("requires", "provides", "excludes")


class CompileError(CapwardError):
    def __init__(self, faults: list[str]) -> None:
        super().__init__("; ".join(faults))
        self.faults = faults


@dataclass(frozen=True)
class Module:
    name: str
    file: Path
    requires: frozenset[str]
    provides: frozenset[str]  # with its own name
    excludes: frozenset[str]
    values: dict[str, str | None]  # None must be given by the fleet or the node
    resources: list[dict[str, Any]]


@dataclass(frozen=True)
class Node:
    modules: frozenset[str]
    values: dict[str, str | None]


@dataclass(frozen=True)
class Fleet:
    modules: dict[str, Module]
    nodes: dict[str, Node]
    values: dict[str, str | None]


class _EveryKey(Container[str]):
    """Keeps each YAML scalar as it was written: `0644` and `1.10` are not numbers here."""

    def __contains__(self, key: object) -> bool:
        return True


class _Reader:
    def __init__(self) -> None:
        self.faults: list[str] = []

    def document(self, file: Path, keys: tuple[str, ...]) -> dict[str, Any]:
        try:
            found = documents.load(documents.read_bytes(file), str(file), _EveryKey())
        except DocumentError as error:
            self.faults.append(error.message)
            return {}
        if not isinstance(found, dict) or str(found.get("version")) != VERSION:
            self.faults.append(f"{file}: this must be a mapping with `version: {VERSION}`")
            return {}
        return self.mapping(found, str(file), ("version", *keys))

    def mapping(self, found: Any, where: str, keys: tuple[str, ...] = ()) -> dict[str, Any]:
        if not isinstance(found, dict):
            if found is not None:
                self.faults.append(f"{where} must be a mapping")
            return {}
        self.faults += [
            f"{where}: {quoted(key)} is not one of {', '.join(keys)}"
            for key in found
            if keys and key not in keys
        ]
        return found

    def names(self, found: Any, where: str) -> frozenset[str]:
        found = [] if found is None else found
        if isinstance(found, list) and all(
            isinstance(each, str) and _NAME.fullmatch(each) for each in found
        ):
            return frozenset(found)
        self.faults.append(f"{where} must be a list of names of letters, digits and _.-")
        return frozenset()

    def values(self, found: Any, where: str) -> dict[str, str | None]:
        values: dict[str, str | None] = {}
        for name, value in self.mapping(found, f"{where}: values").items():
            if name == "node" or not re.fullmatch(VALUE_NAME, name):
                self.faults.append(f"{where}: {quoted(name)} cannot be the name of a value")
            elif isinstance(value, int):  # from JSON
                values[name] = str(value).lower()
            elif isinstance(value, str | None):
                values[name] = value
            else:
                self.faults.append(f"{where}: the value {name} must be text. Put it in quotes.")
        return values

    def module(self, file: Path) -> Module:
        found = self.document(file, (*_LISTS, "values", "resources"))
        requires, provides, excludes = (self.names(found.get(k), f"{file}: {k}") for k in _LISTS)
        resources = [] if found.get("resources") is None else found["resources"]
        if not isinstance(resources, list) or not all(isinstance(r, dict) for r in resources):
            self.faults.append(f"{file}: resources must be a list of mappings")
        values = self.values(found.get("values"), str(file))
        return Module(
            file.stem, file, requires, provides | {file.stem}, excludes, values, resources
        )

    def node(self, found: Any, where: str) -> Node:
        found = self.mapping(found, where, ("modules", "values"))
        if found.get("modules") is None:  # a slip here would empty the node
            self.faults.append(f"{where}: modules is missing. For none, write `modules: []`.")
        modules = self.names(found.get("modules"), f"{where}: modules")
        return Node(modules, self.values(found.get("values"), where))


def read(file: Path) -> Fleet:
    """Raises CompileError with every fault in every file."""
    reader, modules = _Reader(), dict[str, Module]()
    found = reader.document(file, ("values", "nodes"))
    for path in sorted((file.parent / "modules").glob("[!.]*")):
        if path.suffix.lower() in SUFFIXES:
            if other := modules.get(path.stem):
                reader.faults.append(f"{other.file} and {path} are the same module. Keep one.")
            modules[path.stem] = reader.module(path)
    listed = reader.mapping(found.get("nodes"), f"{file}: nodes")
    nodes = {name: reader.node(node, f"{file}: node {name}") for name, node in listed.items()}
    values = reader.values(found.get("values"), str(file))
    if reader.faults:
        raise CompileError(reader.faults)
    return Fleet(modules, nodes, values)
