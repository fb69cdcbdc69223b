"""The rules for `cfg:system:default`: the flags, `pools` and `timeouts`."""

from difflib import get_close_matches
from typing import Any, Final, get_args

import msgspec

from capward.mesh.policy.authority import DEFAULT, DRAINED, FLAGS, PLACEMENT, Authority, Change
from capward.mesh.policy.records import Flags, Mode, Placement, Pool, TopicLimits
from capward.mesh.protocol import names
from capward.mesh.protocol.names import quoted
from capward_registry.rules.checks import invalid, normalized_list, parsed
from capward_registry.rules.state import DEFAULT_KEY, Edit, State, same
from capward_registry.rules.topics import check_limits

MODES: Final = get_args(Mode)
SWITCHES: Final = ("schema_enforcement", "worker_attestation", "worker_readiness_required")
_GRANDFATHERED: Final = "grandfathered"


def merged(stored: Any, patch: Any) -> Any:
    """A JSON merge patch (RFC 7386): objects merge deeply, and null deletes."""
    if not isinstance(patch, dict):
        return patch
    result = dict(stored) if isinstance(stored, dict) else {}
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = merged(result.get(name), value)
    return result


def patched(state: State, name: str, patch: Any) -> Edit:
    """One top-level entry of a patch."""
    stored = state.data(DEFAULT_KEY).get(name)
    value = merged(stored, patch)
    if same(value, stored):
        return Edit(DEFAULT_KEY, name, value)
    if name == FLAGS:
        return _flags_edit(stored, _flags(stored, {} if value is None else value))
    if value is not None:
        if stored is None:
            _check_spelling(name)
        if name == "pools":
            _check_pools(value)
        elif name == DRAINED:
            _check_drained(value)
        elif name == "timeouts":
            _check_timeouts(value)
        elif name == PLACEMENT:
            shown = msgspec.structs.asdict(parsed(Placement, value, PLACEMENT))
            return Edit(DEFAULT_KEY, name, value, {PLACEMENT: shown})
    return Edit(DEFAULT_KEY, name, value)


def seeded(flags: Flags) -> Edit:
    return _flags_edit(None, _switches(flags))


def _switches(flags: Flags) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in SWITCHES}


def _flags_edit(stored: Any, value: dict[str, Any]) -> Edit:
    def shown(fields: Any) -> dict[str, Any]:
        flags = Authority([Change(DEFAULT, FLAGS, fields)]).flags
        count = {_GRANDFATHERED: len(flags.grandfathered)} if flags.grandfathered else {}
        return _switches(flags) | count

    before = {} if stored is None else {"flags_before": shown(stored)}
    return Edit(DEFAULT_KEY, FLAGS, value, before | {"flags": shown(value)})


def _check_spelling(name: str) -> None:
    """A flag in the wrong place would be stored, do nothing, and seem to be set."""
    if get_close_matches(name.lower()[:64], (FLAGS, *SWITCHES), cutoff=0.85):
        raise invalid(
            f"{quoted(name)} would have no effect. Flags go inside {FLAGS!r}, "
            f'as in {{"{FLAGS}": {{"worker_attestation": "warn"}}}}.'
        )


def _flags(stored: Any, value: Any) -> dict[str, Any]:
    flags = _switches(Flags()) | _object(value, FLAGS)
    known = Flags.__struct_fields__
    for name, setting in flags.items():
        if name not in known and not (isinstance(stored, dict) and name in stored):
            guess = get_close_matches(name.lower()[:64], known, n=1)
            hint = f"Did you mean {guess[0]}?" if guess else f"The flags are {', '.join(known)}."
            raise invalid(f"no flag is called {quoted(name)}. {hint}")
        if name in SWITCHES:
            flags[name] = _switch(name, setting)
    ids = flags.pop(_GRANDFATHERED, [])
    if not isinstance(ids, list) or not all(
        isinstance(worker_id, str) and names.is_worker_id(worker_id) for worker_id in ids
    ):
        raise invalid(f"{_GRANDFATHERED} must be a list of worker ids: {names.WORKER_ID_RULE}")
    return flags | ({_GRANDFATHERED: sorted(set(ids))} if ids else {})


def _switch(name: str, setting: Any) -> str | bool:
    word = str(setting).strip().lower() if isinstance(setting, str | bool) else ""
    if name == "worker_readiness_required":
        if word in ("true", "false"):
            return word == "true"
        allowed = "true or false"
    else:
        if setting is False:  # how a YAML 1.1 loader reads an unquoted `off`
            return "off"
        if word in MODES:
            return word
        allowed = "off, warn or enforce"
    raise invalid(f"{name} cannot be {quoted(str(setting))}. Use {allowed}.")


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise invalid(f"{what} must be an object")
    return value


def _section(value: Any, what: str, name: str) -> dict[str, Any]:
    parent = _object(value, what)
    if name in parent and name.capitalize() in parent:
        raise invalid(
            f"{what} would have both {name!r} and {name.capitalize()!r}, and one would be "
            "passed over. Use the spelling that is stored, or set that one to null."
        )
    found = parent.get(name, parent.get(name.capitalize()))
    return {} if found is None else _object(found, f"{what}.{name}")


def _check_topic(name: str, what: str) -> None:
    if not names.is_topic_pattern(name):
        raise invalid(f"{quoted(name)} in {what} is not a topic name. Use {names.TOPIC_RULE}.")


def _check_drained(value: Any) -> None:
    for worker_id in _object(value, DRAINED):
        if not names.is_worker_id(worker_id):
            raise invalid(f"{quoted(worker_id)} is not a worker id. Use {names.WORKER_ID_RULE}.")


def _check_pools(value: Any) -> None:
    for topic, mapped in _section(value, "pools", "topics").items():
        _check_topic(topic, "pools.topics")
        pools = mapped if isinstance(mapped, list) else [mapped]
        if not pools or not all(isinstance(pool, str) and names.is_pool(pool) for pool in pools):
            raise invalid(
                f"pools.topics must map {quoted(topic)} to a pool or a list of pools, "
                f"each {names.POOL_RULE}"
            )
    for name, fields in _section(value, "pools", "pools").items():
        if not names.is_pool(name):
            raise invalid(f"{quoted(name)} is not a pool name. Use {names.POOL_RULE}.")
        pool = parsed(Pool, {} if fields is None else fields, f"pool {quoted(name)}")
        normalized_list(pool.requires, f"requires of pool {quoted(name)}")


def _check_timeouts(value: Any) -> None:
    for topic, fields in _section(value, "timeouts", "topics").items():
        _check_topic(topic, "timeouts.topics")
        what = f"{quoted(topic)} in timeouts.topics"
        limits = parsed(TopicLimits, {} if fields is None else fields, what)
        check_limits(limits.timeout_seconds or None, limits.max_retries, what)  # 0 means unset
