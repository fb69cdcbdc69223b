"""Which modules a node gets, and in what order. The order of the files' lists has no effect."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from capward_cli.nodes.sources import CompileError, Module


def _providers(modules: Iterable[Module]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for module in modules:
        for name in module.provides:
            found.setdefault(name, set()).add(module.name)
    return found


def _closure(modules: Mapping[str, Module], assigned: Iterable[str]) -> list[Module]:
    """A requirement brings in a module when no other could meet it."""
    possible, chosen, waiting = _providers(modules.values()), set[str](), list(assigned)
    while waiting:
        if (name := waiting.pop()) not in chosen:
            chosen.add(name)
            for needed in modules[name].requires:
                if len(possible.get(needed, ())) == 1:
                    waiting += possible[needed]
    return [modules[name] for name in sorted(chosen)]


def _faults(modules: Mapping[str, Module], chosen: list[Module]) -> Iterator[str]:
    possible, present = _providers(modules.values()), _providers(chosen)
    for module in chosen:
        for needed in sorted(module.requires - present.keys()):
            if choice := " or ".join(sorted(possible.get(needed, ()))):
                yield f"{module.name} requires {needed}. Give the node {choice}."
            else:
                yield f"{module.name} requires {needed}, which no module provides"
        for barred in sorted(module.excludes):
            for other in sorted(present.get(barred, set()) - {module.name}):
                how = "which the node has" if other == barred else f"which {other} provides"
                yield f"conflict: {module.name} excludes {barred}, {how}"


def ordered(modules: Mapping[str, Module], assigned: frozenset[str]) -> list[Module]:
    """Each after all that provide what it requires, and otherwise by name."""
    faults = [f"there is no modules/{name}.yaml" for name in sorted(assigned - modules.keys())]
    chosen = _closure(modules, assigned & modules.keys())
    faults += _faults(modules, chosen)
    present, graph = _providers(chosen), TopologicalSorter[str]()
    for module in chosen:
        before = {name for needed in module.requires for name in present.get(needed, ())}
        graph.add(module.name, *sorted(before - {module.name}))
    try:
        graph.prepare()
    except CycleError as error:
        faults.append(f"cycle: {' requires '.join(reversed(error.args[1]))}")
    if faults:
        raise CompileError(faults)
    order, ready = [], list[str]()
    while graph.is_active():
        for name in graph.get_ready():
            heapq.heappush(ready, name)
        order.append(modules[name := heapq.heappop(ready)])
        graph.done(name)
    return order
