"""Filling an empty topic registry, once, from the legacy map of topics to pools."""

from collections.abc import Mapping
from typing import Any, Final

from capward.errors import RefusedError
from capward.mesh.api.registry import Step
from capward.mesh.policy.authority import member
from capward.mesh.policy.records import TopicRegistration
from capward_registry.rules import topics
from capward_registry.rules.checks import in_lower_case, invalid
from capward_registry.rules.draft import Draft
from capward_registry.rules.state import PACKS_KEY, TOPICS_KEY, Edit, Plan, State, same

MARK: Final = "legacy_map_read_at"  # in the `meta` of the topics document


def pools_of(mapped: Any) -> tuple[str, ...]:
    return tuple(str(pool) for pool in (mapped if isinstance(mapped, list) else [mapped]) if pool)


def pools_in(document: Any) -> dict[str, Any]:
    """The pools that a map or an overlay defines, as they are stored."""
    return {
        name: in_lower_case(fields) if isinstance(fields, dict) else fields or {}
        for name, fields in member(document, "pools").items()
    }


def mapped_pools(overlay: dict[str, Any]) -> list[str]:
    """The pools to which a pack's overlay maps topics."""
    mapped = member(overlay["patch"], "topics").values() if overlay["key"] == "pools" else ()
    return [pool for each in mapped for pool in pools_of(each)]


def pack_topics(packs: Mapping[str, Any]) -> dict[str, tuple[str, dict[str, Any]]]:
    """For each topic in the packs document's data, its pack and its entry in the manifest."""
    found = {}
    for pack_id, record in member(packs, "installed").items():
        listed = member(record, "manifest").get("topics")
        for entry in listed if isinstance(listed, list) else ():
            if isinstance(entry, dict) and isinstance(entry.get("name"), str):
                found[entry["name"]] = pack_id, entry
    return found


def is_due(state: State) -> bool:
    marked = MARK in (state.documents.get(TOPICS_KEY, {}).get("meta") or {})
    return not marked and not state.data(TOPICS_KEY)


def close(draft: Draft, now: str) -> None:
    """From now on the map registers nothing by itself."""
    mark = Edit(TOPICS_KEY, MARK, now, meta=True)
    if draft.state.value_before(mark) is None:
        draft.add([mark])


def _register(draft: Draft, mapping: Mapping[str, Any]) -> list[Step]:
    owners, steps = pack_topics(draft.state.data(PACKS_KEY)), []
    for name, mapped in mapping.items():
        if name in draft.state.data(TOPICS_KEY):
            steps.append(Step("unchanged", "topic", name))
            continue
        pack_id = owners[name][0] if name in owners else None
        topic = TopicRegistration(name, pack_id=pack_id, pools=pools_of(mapped))
        try:
            draft.add(topics.put(draft.state, topic).edits)
            steps.append(Step("create", "topic", name))
        except RefusedError as error:
            steps.append(Step("skip", "topic", name, note=error.message))
    return steps


def fill(draft: Draft, now: str) -> list[Step]:
    mapping = draft.section("pools", "topics")
    if not mapping or not is_due(draft.state):
        return []
    steps = _register(draft, mapping)
    close(draft, now)
    return steps


def then_fill(state: State, plan: Plan, now: str) -> Plan:
    draft = Draft(state)
    draft.add(plan.edits)
    return draft.plan(plan.answer) if fill(draft, now) else plan


def at_start(state: State, file: dict[str, Any] | None, now: str) -> Plan:
    """The file is input only while the topic registry has never been filled."""
    draft = Draft(state)
    if file is not None and is_due(state):
        draft.merge("pools", _checked(file))
    steps = fill(draft, now)
    return draft.plan(steps)


def _checked(pools: Any) -> dict[str, Any]:
    if not member(pools, "topics"):
        raise invalid("the map has no topics. It needs `topics`, from each topic to its pools.")
    for part, value in pools.items():
        if part.lower() in ("topics", "pools") and value and value != member(pools, part.lower()):
            raise invalid(f"the map must have one `{part.lower()}`, and that must be a mapping")
    rest = {part: value for part, value in pools.items() if part.lower() not in ("topics", "pools")}
    return rest | {"topics": member(pools, "topics"), "pools": pools_in(pools)}


def import_pools(state: State, pools: dict[str, Any], now: str, *, add_missing: bool) -> Plan:
    draft, mapping = Draft(state), member(pools, "topics")
    before = draft.section("pools", "pools")
    draft.merge("pools", _checked(pools))
    if add_missing or is_due(state):
        steps = _register(draft, mapping)
        close(draft, now)
    else:
        note = "the registry has been filled before; --add-missing registers it"
        steps = [
            Step("unchanged", "topic", name)
            if name in state.data(TOPICS_KEY)
            else Step("skip", "topic", name, note=note)
            for name in mapping
        ]
    after = draft.section("pools", "pools")
    for name in pools_in(pools):
        action = "unchanged" if same(before.get(name), after[name]) else "update"
        steps.append(Step(action if name in before else "create", "pool", name))
    return draft.plan(steps)
