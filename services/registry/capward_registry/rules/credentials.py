"""The rules for worker credentials.

A record is never deleted, and a token that was revoked never attests again.
"""

import re
from collections.abc import Iterator
from typing import Any, Final

from msgspec.structs import replace

from capward.errors import Code, RefusedError
from capward.mesh.api.registry import CredentialIssued, IssueCredential
from capward.mesh.base.times import parse_rfc3339, rfc3339
from capward.mesh.policy.authority import fingerprint
from capward.mesh.policy.records import WorkerCredential
from capward.mesh.protocol import names, signing
from capward.mesh.protocol.limits import LIST_ITEMS
from capward.mesh.protocol.names import DEFAULT_TENANT, quoted
from capward_registry.rules import tenants
from capward_registry.rules.api_keys import ADMIN
from capward_registry.rules.checks import (
    PATTERN_RULE,
    TEXT_RULE,
    check_overlap,
    invalid,
    is_text,
    normalized_list,
    overlap_end,
    parsed,
    unknown_fields,
)
from capward_registry.rules.state import WORKERS_KEY, Edit, Plan, State

CREATORS: Final = ("pack-install", "admin", "api")
SECRET_FIELDS: Final = frozenset({"credential_hash", "previous", "key_hash", "previous_hash"})
# Only the parameters are checked closely. A hash that is cut short simply matches no token.
_HASH: Final = re.compile(
    r"\$argon2id\$v=19\$m=\d{1,9},t=\d{1,3},p=\d{1,3}\$[A-Za-z0-9+/$.]{1,256}"
)
ENROLMENT: Final = ("proof_public_key", "proof_key_id", "agent_id", "tenant_id")
PLACE: Final = ("node", "evidence_source", "node_link")
PEM_CHARS: Final = 1024


def redacted(record: Any) -> Any:
    """A credential or an API key without its hashes."""
    if not isinstance(record, dict):
        return None
    return {name: value for name, value in record.items() if name not in SECRET_FIELDS}


def _stored(state: State, worker_id: str) -> dict[str, Any]:
    record = state.data(WORKERS_KEY).get(worker_id)
    return record if isinstance(record, dict) else {}


def _check_id(worker_id: str) -> None:
    if not names.is_credential_id(worker_id):
        raise RefusedError(
            Code.INVALID_ID,
            f"{quoted(worker_id)} is not a worker id. Use {names.WORKER_ID_RULE}; "
            "a final '*' makes it a prefix.",
        )


def _enrolment(credential: WorkerCredential, what: str) -> dict[str, Any]:
    fields = {name: getattr(credential, name) for name in (*ENROLMENT, "expires_at")}
    if credential.expires_at:
        try:
            fields["expires_at"] = rfc3339(parse_rfc3339(credential.expires_at))
        except (ValueError, OverflowError):
            raise invalid(f"expires_at of {what} must be an RFC 3339 time") from None
    if pem := credential.proof_public_key:
        if len(pem) > PEM_CHARS or (key := signing.public_key(pem)) is None:
            raise invalid(f"proof_public_key of {what} must be a P-256 public key in PEM")
        fields["proof_public_key"] = signing.public_pem(key)
        defaults = (signing.key_id(key), credential.worker_id, DEFAULT_TENANT)
        for name, default in zip(ENROLMENT[1:], defaults, strict=True):
            fields[name] = fields[name] or default
    for name in ENROLMENT[1:]:
        if fields[name] and not is_text(fields[name]):
            raise invalid(f"{name} of {what} must be {TEXT_RULE}")
    return fields


def _place(credential: WorkerCredential, what: str) -> dict[str, Any]:
    fields = {name: getattr(credential, name) for name in PLACE}
    for name, value in fields.items():
        if value and isinstance(value, str) and not names.is_label(value):
            raise invalid(f"{name} of {what} must be {names.LABEL_RULE}")
    if (credential.evidence_source or credential.node_link) and not credential.node:
        raise invalid(f"{what} is for a collector or a link agent, so name its node")
    return fields


def _served(credential: WorkerCredential, what: str) -> list[str]:
    """Neither trimmed nor thinned out: a name may end in a space, and no names mean everyone."""
    served = sorted(set(credential.tenants))
    if len(served) > LIST_ITEMS:
        raise invalid(f"tenants of {what} has {len(served)} entries; the limit is {LIST_ITEMS}")
    for name in served:
        tenants.check_name(name)
    return served


def _kept_tenants(stored: dict[str, Any]) -> tuple[str, ...]:
    """For a write that does not name them, which must not open the worker to everyone."""
    return tuple(stored.get("tenants") or ())


def _check_tenants(state: State, record: dict[str, Any]) -> None:
    for name in () if record["revoked_at"] else record.get("tenants", ()):
        tenants.check_open(state, name)


def _record(credential: WorkerCredential) -> dict[str, Any]:
    _check_id(credential.worker_id)
    what = f"credential {quoted(credential.worker_id)}"

    def patterns(field: str) -> list[str]:
        listed = getattr(credential, field)
        return normalized_list(listed, f"{field} of {what}", names.is_topic_pattern, PATTERN_RULE)

    added = {"submit_topics": patterns("submit_topics"), "tenants": _served(credential, what)}
    added |= _enrolment(credential, what) | _place(credential, what)
    return {
        "worker_id": credential.worker_id,
        "credential_hash": credential.credential_hash or None,
        "allowed_pools": normalized_list(
            credential.allowed_pools, f"allowed_pools of {what}", names.is_pool, names.POOL_RULE
        ),
        "allowed_topics": patterns("allowed_topics"),
        "pack_id": credential.pack_id or None,
        "created_by": credential.created_by,
        "created_at": credential.created_at,
        "revoked_at": credential.revoked_at or None,
    } | {name: value for name, value in added.items() if value}


def _edit(worker_id: str, record: dict[str, Any]) -> Edit:
    shown: dict[str, Any] = {"revoked": bool(record.get("revoked_at"))}
    if isinstance(credential_hash := record.get("credential_hash"), str):
        shown["credential"] = fingerprint(credential_hash)
    if served := record.get("tenants"):
        shown["tenants"] = served
    return Edit(WORKERS_KEY, worker_id, record, shown)


def _replacing(stored: dict[str, Any], record: dict[str, Any], until: str) -> dict[str, Any]:
    """The token that is replaced counts up to `until`, or to its own expiry."""
    old_hash, previous = stored.get("credential_hash"), stored.get("previous")
    if old_hash != record["credential_hash"]:
        retired = {
            "credential_hash": old_hash,
            "valid_until": min(until, stored.get("expires_at") or until),
        }
        retired |= {name: stored[name] for name in ENROLMENT[:2] if stored.get(name)}
        in_force = old_hash and isinstance(old_hash, str) and not stored.get("revoked_at")
        previous = retired if in_force else None
    kept = unknown_fields(WorkerCredential, stored)
    return record | ({"previous": previous} if previous else {}) | kept


def _creator(actor: str) -> str:
    return "admin" if actor == f"key:{ADMIN}" else "api"


def requested(command: IssueCredential, stored: dict[str, Any]) -> dict[str, Any]:
    """The record that a command asks for. Cheap, so that bad input never costs a hash."""
    check_overlap(command.overlap_seconds)
    # A revoked key is not carried over, and neither is the id of a key that is replaced.
    stale = stored.get("revoked_at") or command.proof_public_key is not None
    fields: dict[str, Any] = {name: getattr(command, name) for name in (*ENROLMENT, *PLACE)}
    for name in (*(ENROLMENT[2:] if stale else ENROLMENT), *PLACE):
        if fields[name] is None:
            fields[name] = stored.get(name)
    return _record(
        WorkerCredential(
            command.worker_id,
            allowed_pools=command.allowed_pools,
            allowed_topics=command.allowed_topics,
            submit_topics=command.submit_topics,
            created_by=_creator(command.actor),
            expires_at=command.expires_at,
            tenants=_kept_tenants(stored) if command.tenants is None else command.tenants,
            **fields,
        )
    )


def issue(state: State, command: IssueCredential, token: str, hashed: str, now: str) -> Plan:
    stored = _stored(state, command.worker_id)
    wanted = requested(command, stored)
    _check_tenants(state, wanted)
    if "expires_at" in wanted and wanted["expires_at"] <= now:
        raise invalid(f"expires_at is {wanted['expires_at']}, which has passed")
    # A pack still owns a credential that was rotated, and revokes it when it is uninstalled.
    issued = {"credential_hash": hashed, "pack_id": stored.get("pack_id"), "created_at": now}
    record = _replacing(stored, wanted | issued, overlap_end(command.overlap_seconds, now))
    answer = CredentialIssued(token, redacted(record), created=not stored)
    return state.plan([_edit(command.worker_id, record)], answer)


def for_pack(state: State, wanted: WorkerCredential, hashed: str | None, now: str) -> Edit:
    """Without a new hash, only the allow-lists change."""
    stored = _stored(state, wanted.worker_id)
    record = _record(replace(wanted, tenants=_kept_tenants(stored)))
    if hashed:
        _check_tenants(state, record)
        record = _replacing(stored, record | {"credential_hash": hashed}, now)
    else:
        record = stored | {name: record[name] for name in ("allowed_pools", "allowed_topics")}
    return _edit(wanted.worker_id, record)


def revoke(state: State, worker_id: str, actor: str, now: str) -> Plan:
    if stored := _stored(state, worker_id):
        revoked_at = stored.get("revoked_at") or now
        return state.plan([_edit(worker_id, stored | {"revoked_at": revoked_at})])
    _check_id(worker_id)
    if not state.authority(WORKERS_KEY).credential_for(worker_id):
        raise RefusedError(Code.NOT_FOUND, f"no credential covers the worker {quoted(worker_id)}")
    exact = WorkerCredential(worker_id, created_by=_creator(actor), created_at=now, revoked_at=now)
    return Plan([_edit(worker_id, _record(exact))])


def without_tenant(state: State, tenant: str, now: str) -> Iterator[Edit]:
    """Take the tenant off every credential, and revoke those that serve no other."""
    for worker_id in state.data(WORKERS_KEY):
        stored = _stored(state, worker_id)
        if tenant not in (served := _kept_tenants(stored)):
            continue
        if others := [name for name in served if name != tenant]:
            yield _edit(worker_id, stored | {"tenants": others})
        else:
            yield _edit(worker_id, stored | {"revoked_at": stored.get("revoked_at") or now})


def patched(
    state: State, worker_id: str, fields: Any, actor: str, now: str, *, imported: bool = False
) -> Edit:
    """One entry of a patch to the workers document. The hash and tenants stay unless given."""
    what = f"credential {quoted(worker_id)}"
    if fields is None:
        raise invalid(f"{what} cannot be deleted, so that its id stays resolvable. Revoke it.")
    if not isinstance(fields, dict) or fields.get("worker_id") not in (None, worker_id):
        raise invalid(f"{what} must be an object whose worker_id is the key that it stands under")
    stored = _stored(state, worker_id)
    defaults = {"created_by": _creator(actor), "created_at": now}
    kept = (*defaults, "credential_hash", "tenants")
    defaults |= {name: stored[name] for name in kept if stored.get(name)}
    given = {name: value for name, value in fields.items() if value not in (None, "")}
    fixed = {"worker_id": worker_id, "previous": None}
    credential = parsed(WorkerCredential, defaults | given | fixed, what)
    _check_patched(credential, stored, what)
    if not imported and credential.created_by not in (*CREATORS, stored.get("created_by")):
        raise invalid(f"created_by of {what} must be one of {', '.join(CREATORS)}")
    if stored.get("revoked_at") and credential.revoked_at:
        credential = replace(credential, revoked_at=stored["revoked_at"])
    record = _replacing(stored, _record(credential), now)
    _check_tenants(state, record)
    return _edit(worker_id, record | unknown_fields(WorkerCredential, fields))


def _check_patched(credential: WorkerCredential, stored: dict[str, Any], what: str) -> None:
    rotated = credential.credential_hash != (stored.get("credential_hash") or "")
    if rotated and not _HASH.fullmatch(credential.credential_hash):
        raise invalid(f"credential_hash of {what} is not an Argon2id hash in PHC format")
    if stored.get("revoked_at") and not credential.revoked_at and not rotated:
        raise RefusedError(
            Code.CONFLICT, f"{what} is revoked, and its token stays so. Issue a new credential."
        )
    if not credential.credential_hash and not credential.revoked_at:
        raise invalid(f"{what} has no credential_hash. Give one, or issue the credential.")
    if credential.pack_id and not is_text(credential.pack_id):
        raise invalid(f"pack_id of {what} must be {TEXT_RULE}")
    try:
        for moment in filter(None, (credential.created_at, credential.revoked_at)):
            parse_rfc3339(moment)
    except (ValueError, OverflowError):
        raise invalid(f"created_at and revoked_at of {what} must be RFC 3339 times") from None
