"""Whether a worker's packets count.

The verifier, the projector and the dispatcher all decide with these functions, so what is
shown or previewed cannot drift from what is enforced.
"""

from typing import Final

import msgspec

from capward.errors import Code
from capward.mesh.base.times import parse_rfc3339
from capward.mesh.policy.authority import Authority, fingerprint
from capward.mesh.policy.records import Mode, RetiredToken, WorkerCredential
from capward.mesh.protocol.workers import Standing, WorkerSnapshot


class Proof(msgspec.Struct, frozen=True, omit_defaults=True, array_like=True):
    """What a packet's token showed. What follows from it depends on the mode."""

    credential: str = ""  # fingerprint of the hash that the token matched
    offered: bool = False  # the packet had a token
    enveloped: bool = False  # the matching token was BusPacket.auth_token


TOKEN_FAULTS: Final = frozenset(
    {Code.UNKNOWN_WORKER, Code.TOKEN_MISSING, Code.TOKEN_INVALID, Code.TOKEN_EXPIRED}
)


class Judgement(msgspec.Struct, frozen=True):
    standing: Standing
    reason: str = ""


_ATTESTED: Final = Judgement(Standing.ATTESTED)


def _is_past(moment: str | None, at_ms: int) -> bool:
    try:
        return moment is not None and at_ms > parse_rfc3339(moment)
    except (ValueError, OverflowError):
        return True


def secrets_in_force(credential: WorkerCredential, at_ms: int) -> list[RetiredToken]:
    """The tokens' hashes, each with its enrolled key, that attest a packet sent at that time."""
    found = []
    if credential.credential_hash and not _is_past(credential.expires_at, at_ms):
        key = (credential.proof_public_key or "", credential.proof_key_id or "")
        found.append(RetiredToken(credential.credential_hash, credential.expires_at or "", *key))
    if credential.previous and not _is_past(credential.previous.valid_until, at_ms):
        found.append(credential.previous)
    return found


def proves(credential: WorkerCredential | None, proof: Proof, at_ms: int) -> bool:
    if credential is None or not proof.credential:
        return False
    for secret in secrets_in_force(credential, at_ms):
        if proof.credential == fingerprint(secret.credential_hash):
            return True
    return False


def judge(
    authority: Authority,
    worker_id: str,
    proof: Proof,
    at_ms: int,
    pool: str | None = None,
    mode: Mode | None = None,
) -> Judgement:
    """`pool` is a heartbeat's claim. `mode` previews another setting of the flag."""
    mode = mode or authority.flags.worker_attestation
    shut_out = Standing.REFUSED if mode == "enforce" else Standing.BARRED
    tolerated = Standing.UNATTESTED if mode == "off" else Standing.FLAGGED
    credential = authority.credential_for(worker_id)
    if credential is None:
        refused = mode == "enforce" and worker_id not in authority.flags.grandfathered
        return Judgement(Standing.REFUSED if refused else tolerated, Code.UNKNOWN_WORKER)
    if credential.revoked_at:
        return Judgement(shut_out, Code.WORKER_REVOKED)
    fault = ""
    if not proves(credential, proof, at_ms):
        fault = Code.TOKEN_INVALID if proof.offered else Code.TOKEN_MISSING
        fault = Code.TOKEN_EXPIRED if _is_past(credential.expires_at, at_ms) else fault
        if mode == "enforce":
            return Judgement(Standing.REFUSED, fault)
    if pool is not None and pool not in credential.allowed_pools:
        if mode != "off":
            return Judgement(shut_out, Code.POOL_NOT_ALLOWED)
        fault = fault or Code.POOL_NOT_ALLOWED
    return Judgement(tolerated, fault) if fault else _ATTESTED


def rejudge(
    authority: Authority, worker: WorkerSnapshot, at_ms: int, mode: Mode | None = None
) -> Judgement:
    """A snapshot's own `standing` is telemetry; this asks authority again."""
    proof = Proof(worker.credential, worker.token_offered)
    return judge(authority, worker.worker_id, proof, at_ms, worker.pool, mode)
