"""Keeping the cost of a validation bounded, whatever the schema and the payload.

Most schemas cost time in proportion to the payload, and run untouched. Two things can cost
far more: references that recurse or multiply, and patterns that need backtracking. Those get
a check of a meter put in front of them. A payload that uses up the meter is not valid.
"""

import threading
import time
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any, Final

import jsonschema_rs

from capward.mesh.schemas.references import DRAFTS, Linked, Node, Subschema, invalid

CPU_SECONDS: Final = 1.0  # for one payload
QUICK_SECONDS: Final = 0.01  # for one that shares its time with others
UNMETERED_SUBSCHEMAS: Final = 2000  # counted with references expanded
CHAIN_LENGTH: Final = 100  # subschemas applied to one value inside each other; bounds the stack
BACKTRACKS: Final = 1_000_000
PATTERN_WORK: Final = 1 << 28  # backtracks times characters: each backtrack may scan the text

GATES: Final = "capward://gates/all"
_GATE: Final = "x-capward-gate"
_PATTERN: Final = "x-capward-pattern"
_STEPS_PER_CLOCK: Final = 64  # reading the thread's clock is a system call


class Meter(threading.local):
    """What is left for the validation that this thread is running."""

    deadline = 0.0
    steps = 0
    spent = False

    def start(self, seconds: float, steps: int = 1 << 62) -> None:
        self.deadline, self.steps, self.spent = time.thread_time() + seconds, steps, False

    def step(self, *, check_clock: bool = False) -> bool:
        self.steps = steps = self.steps - 1
        if steps < 0 or (
            (check_clock or steps % _STEPS_PER_CLOCK == 0) and time.thread_time() > self.deadline
        ):
            self.spent = True
        return not self.spent


meter: Final = Meter()


class _Gate:
    def __init__(self, parent_schema: Node, value: Any, schema_path: list[str | int]) -> None:
        pass

    def validate(self, instance: Any) -> None:
        if not meter.step():
            raise ValueError("too costly")


class _Pattern:
    def __init__(self, parent_schema: Node, value: Any, schema_path: list[str | int]) -> None:
        self._pattern = value

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not matches(self._pattern, instance):
            raise ValueError(f'the value does not match "{self._pattern}"')


KEYWORDS: Final[dict[str, type[Any]]] = {_GATE: _Gate, _PATTERN: _Pattern}
RULES: Final = {_PATTERN: "pattern"}


@lru_cache(maxsize=1024)
def _matcher(pattern: str, backtracks: int) -> jsonschema_rs.Validator:
    options = jsonschema_rs.FancyRegexOptions(backtrack_limit=backtracks)
    return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options, mask="")


def matches(pattern: str, text: str) -> bool:
    """An abandoned match uses up the meter, so that `not` cannot turn it into a success."""
    if not meter.step(check_clock=True):
        return False
    try:
        _matcher(pattern, min(BACKTRACKS, PATTERN_WORK >> len(text).bit_length())).validate(text)
    except jsonschema_rs.ValidationError as error:
        meter.spent = error.kind.as_dict().get("pattern") is None
        return False
    return True


def try_names(patterns: frozenset[str], value: Any) -> None:
    """Meter `patternProperties` beforehand: the validator has no hook for those matches."""
    waiting, tried = [value], set[str]()
    while waiting and not meter.spent:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += item
        elif isinstance(item, dict):
            waiting += item.values()
            for name in item.keys() - tried:
                tried.add(name)
                for pattern in patterns:
                    matches(pattern, name)


def _backtracks(pattern: Any) -> bool:
    """Whether it is a pattern that only the backtracking engine takes."""
    if not isinstance(pattern, str):
        return False
    for options in (jsonschema_rs.RegexOptions(), jsonschema_rs.FancyRegexOptions()):
        try:
            jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options)
        except ValueError:
            continue
        return isinstance(options, jsonschema_rs.FancyRegexOptions)
    return False


def _graph(linked: Linked, *, same_value_only: bool) -> dict[int, list[int]]:
    return {
        key: [id(edge.target) for edge in place.edges if edge.same_value or not same_value_only]
        for key, place in linked.places.items()
    }


def refuse_loops(schema_id: str, linked: Linked) -> None:
    """A schema that applies itself to the same value has no meaning in any draft."""
    graph, length = _graph(linked, same_value_only=True), dict[int, int]()
    try:
        for key in TopologicalSorter(graph).static_order():
            length[key] = 1 + max((length[target] for target in graph[key]), default=0)
    except CycleError:
        raise invalid(
            schema_id,
            "refers to itself in a loop that never ends. "
            "Recursion must pass through a part of the value, such as a property or an item.",
        ) from None
    if max(length.values(), default=0) > CHAIN_LENGTH:
        raise invalid(schema_id, f"chains more than {CHAIN_LENGTH} subschemas on one value")


def _multiplies(linked: Linked) -> bool:
    graph, size = _graph(linked, same_value_only=False), dict[int, int]()
    try:
        for key in TopologicalSorter(graph).static_order():
            size[key] = 1 + sum(size[target] for target in graph[key])
            if size[key] > UNMETERED_SUBSCHEMAS:
                return True
    except CycleError:
        return True
    return any(place.references() not in ([], ["$ref"]) for place in linked.places.values())


class Metering:
    """Puts the meter into a linked schema, where it needs one."""

    def __init__(self, linked: Linked) -> None:
        self._gated: dict[str, int] = {}
        self.needed = False
        names: set[str] = set()
        multiplies = _multiplies(linked)
        for place in linked.places.values():
            node = place.node
            node.pop(_GATE, None)
            node.pop(_PATTERN, None)
            if _backtracks(node.get("pattern")):
                node[_PATTERN] = node.pop("pattern")
                self.needed = True
            if isinstance(node.get("patternProperties"), dict):
                names.update(filter(_backtracks, node["patternProperties"]))
            for keyword in place.references() if multiplies else ():
                self._gate(place, keyword)
                self.needed = True
        self.name_patterns = frozenset(names)
        self.needed |= bool(names)

    def _gate(self, place: Subschema, keyword: str) -> None:
        node, target = place.node, place.node[keyword]
        if place.draft >= 2019:
            if isinstance(others := node.setdefault("allOf", []), list):
                others.append({"if": {_GATE: True}, "then": {keyword: node.pop(keyword)}})
            return
        # Earlier drafts lack `if`, or ignore it beside a $ref: go through a later one.
        if target.startswith("#"):
            target = place.document.addresses[place.base] + target
        node[keyword] = f"{GATES}#/$defs/{self._gated.setdefault(target, len(self._gated))}"

    def gates(self) -> Node:
        """The document to register as GATES."""
        gates = {
            str(number): {"if": {_GATE: True}, "then": {"$ref": target}}
            for target, number in self._gated.items()
        }
        return {"$schema": DRAFTS[2020], "$defs": gates}
