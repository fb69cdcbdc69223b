"""The rules for API keys. Evidence names a key by its name, so names in force are unique."""

import re
from typing import Any, Final

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.api.registry import KeyIssued
from capward.mesh.policy.authority import hash_api_key
from capward.mesh.policy.records import ApiKey
from capward.mesh.protocol.names import quoted
from capward_registry.rules.checks import invalid
from capward_registry.rules.state import KEYS_KEY, Edit, Plan, State

ADMIN: Final = "admin"  # the name of the first key, and the role that manages keys
_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@+-]{0,63}")


def in_force(state: State) -> list[ApiKey]:
    return [key for key in state.authority(KEYS_KEY).keys.values() if not key.revoked_at]


def _edit(key: ApiKey, record: dict[str, Any]) -> Edit:
    shown = {"name": key.name, "role": key.role, "revoked": bool(record["revoked_at"])}
    return Edit(KEYS_KEY, key.id, record, shown)


def issue(state: State, issued: KeyIssued) -> Plan:
    if not _NAME.fullmatch(issued.name):
        raise invalid(
            f"{quoted(issued.name)} is not a key name. "
            "Use 1 to 64 letters, digits and '_.@+-', starting with a letter or digit."
        )
    if any(key.name == issued.name for key in in_force(state)):
        raise RefusedError(
            Code.CONFLICT,
            f"a key called {quoted(issued.name)} is in force. Revoke it or choose another name.",
        )
    key = ApiKey(issued.id, issued.name, issued.role, hash_api_key(issued.key), issued.created_at)
    return Plan([_edit(key, msgspec.structs.asdict(key))], issued)


def revoke(state: State, id_or_name: str, now: str) -> Plan:
    keys, records = in_force(state), state.data(KEYS_KEY)
    field = "id" if id_or_name in records else "name"
    key = next((key for key in keys if getattr(key, field) == id_or_name), None)
    if key is None and id_or_name in records:
        return Plan([])
    if key is None:
        raise RefusedError(
            Code.NOT_FOUND, f"no key has the id {quoted(id_or_name)}, and none in force that name"
        )
    if [other for other in keys if other.role == ADMIN] == [key]:
        raise RefusedError(
            Code.CONFLICT,
            f"{quoted(key.name)} is the last admin key in force. Issue another admin key first.",
        )
    return Plan([_edit(key, records[key.id] | {"revoked_at": now})])
