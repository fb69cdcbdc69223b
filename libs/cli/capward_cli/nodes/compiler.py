"""One node's declaration, from a fleet. No fault repeats a value or a file's content."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

from capward.mesh.protocol import documents
from capward.mesh.protocol.documents import DocumentError
from capward.mesh.protocol.names import quoted
from capward_cli.nodes import graph
from capward_cli.nodes.sources import VALUE_NAME, CompileError, Fleet, Module
from capward_host import declaration
from capward_host.declaration import MAX_BYTES, Declaration, Service
from capward_host.faults import RefusedError
from capward_host.removals import parents

_SLOT: Final = re.compile(rf'\{{\{{ *(?:({VALUE_NAME})|"\{{\{{") *\}}\}}')
_SWITCH: Final = {"true": True, "false": False}


class _Expander:
    def __init__(self) -> None:
        self.faults: list[str] = []
        self._bytes_left = MAX_BYTES

    def _count_bytes(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise CompileError([f"the declaration would be over {MAX_BYTES >> 20} MiB"])

    def _fill(self, found: Any, module: Module, values: Mapping[str, str | None]) -> Any:
        def value(slot: re.Match[str]) -> str:
            text = values.get(slot[1]) if slot[1] else "{{"
            if slot[1] and slot[1] not in values:
                self.faults.append(f"{module.file}: {slot[1]} is not among the module's values")
            self._count_bytes(len(text or ""))
            return text or ""

        if isinstance(found, list):
            return [self._fill(each, module, values) for each in found]
        if not isinstance(found, str):
            return found
        self._count_bytes(len(_SLOT.sub("", found)))
        return _SLOT.sub(value, found)

    def _source(self, name: Any, module: Module) -> dict[str, str]:
        folder = module.file.parent.resolve()
        try:
            path = (folder / name).resolve()
            if not path.is_relative_to(folder):
                raise DocumentError(quoted(name), "is outside the modules folder")
            if path.exists() and not path.is_file():  # a pipe would never end
                raise DocumentError(quoted(name), "is not a regular file")
            data = documents.read_bytes(path, MAX_BYTES)
        except (TypeError, ValueError, RuntimeError, OSError, DocumentError) as error:
            cause = error.message if isinstance(error, DocumentError) else "must name a file"
            self.faults.append(f"{module.file}: source {cause}")
            return {}
        self._count_bytes(len(data))
        try:
            return {"content": data.decode()}
        except UnicodeDecodeError:
            return {"content_base64": base64.b64encode(data).decode()}

    def resources(self, module: Module, given: Mapping[str, str]) -> Iterator[dict[str, Any]]:
        values = {name: given.get(name, own) for name, own in module.values.items()}
        self.faults += [
            f"{module.name} needs the value {name}. Set it for the node or the fleet."
            for name in sorted(values)
            if values[name] is None
        ]
        values["node"] = given["node"]
        for written in module.resources:
            item = {key: self._fill(value, module, values) for key, value in written.items()}
            if isinstance(switch := item.get("enabled"), str):
                item["enabled"] = _SWITCH.get(switch.lower(), switch)
            if "source" in item and item.get("type") == declaration.FILE:
                if item.keys() & {"content", "content_base64"}:
                    self.faults.append(f"{module.file}: a file has a source or content, not both")
                item |= self._source(item.pop("source"), module)
            yield dict(sorted(item.items()))


def _conflicts(resources: list[dict[str, Any]], owners: list[Module]) -> Iterator[str]:
    first: dict[tuple[str, str], Module] = {}
    for item, module in zip(resources, owners, strict=True):
        for key in ("id", "path", "unit"):
            if isinstance(value := item.get(key), str):
                other = first.setdefault((key, value), module)
                if other is not module:
                    both = f"{other.name} and {module.name}"
                    yield f"conflict: {both} both declare the {key} {quoted(value)}"


def _misplaced(compiled: Declaration, owners: list[Module]) -> Iterator[str]:
    """What would fail at its step on a fresh node, and can be seen from here."""
    resources = compiled.resources
    by_id = {each.id: at for at, each in enumerate(resources)}
    by_path = {each.path: at for at, each in enumerate(resources) if not isinstance(each, Service)}
    for at, resource in enumerate(resources):
        if isinstance(resource, Service):
            needs = [by_id[name] for name in resource.restart_on]
        else:
            needs = [by_path[path] for path in parents(resource.path) if path in by_path][:1]
        for need in needs:
            this, that = (f"{resources[n].id} (in {owners[n].name})" for n in (at, need))
            if not isinstance(resource, Service) and resources[need].type == declaration.FILE:
                yield f"conflict: {this} lies under the file {that}"
            elif need >= at:
                apart = owners[need] is not owners[at]
                fix = f"Let {owners[at].name} require {owners[need].name}" if apart else "Swap them"
                yield f"{this} needs {that}, which does not come before it. {fix}."


def compile_node(fleet: Fleet, name: str, serial: int) -> bytes:
    """ASCII JSON that the host accepts. The same input gives the same bytes."""
    if (node := fleet.nodes.get(name)) is None:
        known = ", ".join(sorted(fleet.nodes)[:20]) or "none"
        raise CompileError([f"there is no node {quoted(name)}. The fleet has: {known}"])
    modules, expander = graph.ordered(fleet.modules, node.modules), _Expander()
    for where, values, users in (
        ("the fleet", fleet.values, list(fleet.modules.values())),
        (name, node.values, modules),
    ):
        unused = values.keys() - {each for module in users for each in module.values}
        expander.faults += [
            f"{where} sets {each}, which none of its modules takes" for each in sorted(unused)
        ]
    pairs = (*fleet.values.items(), *node.values.items(), ("node", name))
    given = {key: value for key, value in pairs if value is not None}
    resources = [item for module in modules for item in expander.resources(module, given)]
    owners = [module for module in modules for _ in module.resources]
    if faults := [*dict.fromkeys(expander.faults)] or [*_conflicts(resources, owners)]:
        raise CompileError(faults)
    head = json.dumps({"version": declaration.VERSION, "host": name, "serial": serial})
    lines = ",".join(f"\n  {json.dumps(item)}" for item in resources)  # a line each, for diffs
    data = f'{head[:-1]}, "resources": [{lines}\n]}}\n'.encode()
    try:
        faults = list(_misplaced(declaration.parse(data), owners))
    except RefusedError as error:
        faults = [
            str(fault) if fault.position is None else f"{owners[fault.position].file}: {fault}"
            for fault in error.faults
        ]
    if faults:
        raise CompileError(faults)
    return data
