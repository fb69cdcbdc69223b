"""A change of many steps, each judged on what those before it would leave."""

from collections.abc import Iterable
from typing import Any

from capward.mesh.policy.authority import member
from capward_registry.rules import defaults
from capward_registry.rules.state import DEFAULT_KEY, Edit, Plan, State


class Draft:
    def __init__(self, state: State) -> None:
        self.state = state
        self._base = state
        self._edits: dict[tuple[str, str, bool], Edit] = {}

    def add(self, edits: Iterable[Edit]) -> bool:
        """Whether they change anything."""
        real = self.state.plan(edits).edits
        if real:
            self.state = self.state.apply(real)
            self._edits |= {(edit.key, edit.name, edit.meta): edit for edit in real}
        return bool(real)

    def section(self, name: str, part: str) -> dict[str, Any]:
        """Such as the `topics` of `data.pools`."""
        return member(self.state.data(DEFAULT_KEY).get(name), part)

    def merge(self, name: str, patch: dict[str, Any]) -> bool:
        """Merge into an entry of the default document, keeping the spelling that it has."""
        stored = self.state.data(DEFAULT_KEY).get(name)
        taken = stored if isinstance(stored, dict) else {}
        spelt = {part.lower(): part for part in taken}
        patch = {
            spelt.get(part.lower(), part): value for part, value in patch.items() if value != {}
        }
        return bool(patch) and self.add([defaults.patched(self.state, name, patch)])

    def plan(self, answer: Any = None) -> Plan:
        return self._base.plan(self._edits.values(), answer)
