"""The rules for API keys.

A key's name is its login, and evidence names it so. Names in force are therefore unique
across all tenants.
"""

import re
from collections.abc import Iterator
from typing import Any, Final

from msgspec.structs import replace

from capward.errors import Code, RefusedError
from capward.mesh.api.registry import KeyIssued, RotateKey
from capward.mesh.policy.authority import KEYS, Authority, Change, hash_api_key
from capward.mesh.policy.records import MESH_ROLES, ApiKey
from capward.mesh.protocol import names
from capward.mesh.protocol.names import ALL_TENANTS, quoted
from capward_registry.rules import tenants
from capward_registry.rules.checks import PATTERN_RULE, invalid, normalized_list, overlap_end
from capward_registry.rules.state import KEYS_KEY, Edit, Plan, State

ADMIN: Final = "admin"  # the name of the first key, and the role that manages keys
_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@+-]{0,63}")
_PREVIOUS: Final = ("previous_hash", "previous_until")


def _matching(state: State, field: str, value: str) -> list[ApiKey]:
    """Parses only those that match: a mesh may have thousands."""
    found = (
        Change(KEYS, key_id, record)
        for key_id, record in state.data(KEYS_KEY).items()
        if isinstance(record, dict) and (key_id if field == "id" else record.get(field)) == value
    )
    return list(Authority(found).keys.values())


def in_force(state: State, field: str, value: str) -> list[ApiKey]:
    return [key for key in _matching(state, field, value) if not key.revoked_at]


def _edit(key: ApiKey, record: dict[str, Any] | None) -> Edit:
    revoked = record is None or bool(record.get("revoked_at"))
    shown: dict[str, Any] = {"name": key.name, "role": key.role, "revoked": revoked}
    shown |= {"topics": list(key.topics)} if key.topics else {}
    return Edit(KEYS_KEY, key.id, record, shown, tenant=key.tenant)


def _checked(issued: KeyIssued) -> KeyIssued:
    if not _NAME.fullmatch(issued.name):
        raise invalid(
            f"{quoted(issued.name)} is not a key name. "
            "Use 1 to 64 letters, digits and '_.@+-', starting with a letter or digit."
        )
    if issued.role in MESH_ROLES and issued.tenant != ALL_TENANTS:
        raise invalid(
            f"the role {issued.role} concerns the whole mesh, so its keys are for all tenants. "
            "Name no tenant, or choose another role."
        )
    if issued.topics and issued.role != "publisher":
        raise invalid("topics limit where a key submits, so only a publisher's key can have them")
    if not all(map(str.strip, issued.topics)):  # if it were dropped, the key might have no limit
        raise invalid(f"topics has an empty entry. Use {PATTERN_RULE}.")
    topics = normalized_list(issued.topics, "topics", names.is_topic_pattern, PATTERN_RULE)
    return replace(issued, topics=tuple(topics))


def issue(state: State, issued: KeyIssued, pool_size: int = 0) -> Plan:
    """`pool_size` is the number of NATS accounts for tenants."""
    issued = _checked(issued)
    if in_force(state, "name", issued.name):
        raise RefusedError(
            Code.CONFLICT,
            f"a key called {quoted(issued.name)} is in force. Revoke it or choose another name.",
        )
    key = ApiKey(
        issued.id,
        issued.name,
        issued.role,
        hash_api_key(issued.key),
        issued.created_at,
        tenant=issued.tenant,
        topics=issued.topics,
    )
    # With `tenant` stored even when it is empty, `capward doctor` can tell the keys of 0.1.0.
    always = ("id", "name", "role", "key_hash", "created_at", "revoked_at", "tenant")
    record = {field: getattr(key, field) for field in always}
    record |= {"topics": list(key.topics)} if key.topics else {}
    if key.tenant == ALL_TENANTS:
        return Plan([_edit(key, record)], issued)
    prepared = tenants.prepare_for_key(state, key.tenant, pool_size, key.created_at)
    return Plan([*prepared, _edit(key, record)], issued)


def _find(state: State, id_or_name: str) -> ApiKey | None:
    """None if the key with that id is revoked."""
    is_id = id_or_name in state.data(KEYS_KEY)
    found = in_force(state, "id" if is_id else "name", id_or_name)
    if not found and not is_id:
        raise RefusedError(
            Code.NOT_FOUND, f"no key has the id {quoted(id_or_name)}, and none in force that name"
        )
    return found[0] if found else None


def rotate(state: State, command: RotateKey, secret: str, now: str) -> Plan:
    """The secret before this one counts through the overlap, and any before that no longer."""
    until = overlap_end(command.overlap_seconds, now)
    if (key := _find(state, command.id)) is None:
        message = f"the key {quoted(command.id)} is revoked, and stays so. Create a new one."
        raise RefusedError(Code.CONFLICT, message)
    stored = state.data(KEYS_KEY)[key.id]
    record = {field: value for field, value in stored.items() if field not in _PREVIOUS}
    record["key_hash"] = hash_api_key(secret)
    if command.overlap_seconds:
        record |= {"previous_hash": key.key_hash, "previous_until": until}
    edit = _edit(key, record)
    answer = KeyIssued(secret, key.id, key.name, key.role, key.created_at, key.tenant, key.topics)
    return Plan([replace(edit, shown=edit.shown | {"previous_until": until})], answer)


def _revoked(state: State, key: ApiKey, now: str) -> Edit:
    return _edit(key, state.data(KEYS_KEY)[key.id] | {"revoked_at": now})


def revoke(state: State, id_or_name: str, now: str) -> Plan:
    if (key := _find(state, id_or_name)) is None:
        return Plan([])
    if in_force(state, "role", ADMIN) == [key]:
        raise RefusedError(
            Code.CONFLICT,
            f"{quoted(key.name)} is the last admin key in force. Issue another admin key first.",
        )
    return Plan([_revoked(state, key, now)])


def revoke_all_of(state: State, tenant: str, now: str) -> Iterator[Edit]:
    return (_revoked(state, key, now) for key in in_force(state, "tenant", tenant))


def delete_all_of(state: State, tenant: str) -> Iterator[Edit]:
    return (_edit(key, None) for key in _matching(state, "tenant", tenant))
