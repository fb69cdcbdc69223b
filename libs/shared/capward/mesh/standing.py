"""Whether a worker's packets count, and which jobs it may get.

The verifier, the projector and the dispatcher all decide with these functions, so what is
shown or previewed cannot drift from what is enforced.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Final

import msgspec

from capward.errors import Code
from capward.mesh.authority import (
    DEFAULT,
    POLICIES,
    TOPICS,
    WORKERS,
    Authority,
    Change,
    fingerprint,
)
from capward.mesh.commands import Proof
from capward.mesh.names import topic_matches
from capward.mesh.records import Mode, RetiredToken, TopicRegistration, WorkerCredential
from capward.mesh.times import parse_rfc3339
from capward.mesh.workers import INSTANCE_LABEL, STATE_LABEL, Standing, WorkerSnapshot

KINDS_KEPT: Final = 20_000  # kinds of worker whose reach is remembered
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


def is_ready(authority: Authority, worker: WorkerSnapshot) -> bool:
    awaited = authority.flags.worker_readiness_required or INSTANCE_LABEL in worker.labels
    return bool(worker.last_handshake_ms) or not awaited


def worker_obstacles(authority: Authority, worker: WorkerSnapshot, at_ms: int) -> Iterator[str]:
    """Every reason why the worker gets no job at all."""
    judgement = rejudge(authority, worker, at_ms)
    if judgement.standing in (Standing.BARRED, Standing.REFUSED):
        yield judgement.reason
    if not worker.liveness:
        yield Code.NOT_LIVE
    if not is_ready(authority, worker):
        yield Code.NOT_READY
    if worker.worker_id in authority.drained or STATE_LABEL in worker.labels:
        yield Code.DRAINING
    if (pool := authority.pools.get(worker.pool)) and pool.status != "active":
        yield Code.POOL_INACTIVE


def topic_obstacles(
    authority: Authority,
    worker: WorkerSnapshot,
    topic: TopicRegistration,
    requires: Iterable[str] = (),
) -> Iterator[str]:
    """Every reason why it gets no job of this topic. `requires` is the job's own."""
    if topic.status == "disabled":
        yield Code.TOPIC_DISABLED
    if worker.pool not in topic.all_pools:
        yield Code.WRONG_POOL
    allowed = _allow_list(authority, worker)
    if allowed is not None and not allows(allowed, topic.name):
        yield Code.TOPIC_NOT_ALLOWED
    if worker.ready_topics and topic.name not in worker.ready_topics:
        yield Code.TOPIC_NOT_READY
    needed = {need.lower() for need in (*topic.requires, *requires)}
    if needed and not needed <= _offers(authority, worker):
        yield Code.REQUIRES_UNMET


def allows(patterns: Collection[str], topic: str) -> bool:
    return topic in patterns or any(topic_matches(pattern, topic) for pattern in patterns)


def _allow_list(authority: Authority, worker: WorkerSnapshot) -> tuple[str, ...] | None:
    if authority.flags.worker_attestation == "off":
        return None
    credential = authority.credential_for(worker.worker_id)
    return credential.allowed_topics if credential else None


def _offers(authority: Authority, worker: WorkerSnapshot) -> frozenset[str]:
    pool = authority.pools.get(worker.pool)
    own = (name for name, offered in worker.capabilities.items() if offered)
    return frozenset(name.lower() for name in (*own, *(pool.requires if pool else ())))


class Reach(msgspec.Struct, frozen=True):
    """What a worker can really get. Workers with the same `crew` are interchangeable."""

    crew: str = ""
    topics: tuple[str, ...] = ()
    offers: frozenset[str] = frozenset()


NOTHING: Final = Reach()

# The placement policies that keep a worker from their topics at a given time.
Barring = Callable[[Authority, WorkerSnapshot, int], frozenset[str]]


class Reaches:
    """Works out each kind of worker once, since fleets are many copies of a few kinds."""

    def __init__(self, barring: Barring) -> None:
        self._barring = barring
        self._known: dict[object, Reach] = {}
        self._by_pool: dict[str, list[TopicRegistration]] | None = None

    def affected(self, changes: list[Change] | None, ids: Collection[str]) -> Collection[str]:
        """Note a change of authority, and return those of the workers that it may concern."""
        if changes is None or any(
            change.section in (TOPICS, DEFAULT, POLICIES) for change in changes
        ):
            self._known, self._by_pool = {}, None
            return list(ids)
        names = [change.name for change in changes if change.section == WORKERS]
        prefixes = tuple(name.removesuffix("*") for name in names)  # a pack's id is one too
        return [each for each in ids if each.startswith(prefixes)] if prefixes else []

    def of(self, authority: Authority, worker: WorkerSnapshot, at_ms: int) -> Reach:
        if any(worker_obstacles(authority, worker, at_ms)):
            return NOTHING
        allowed = _allow_list(authority, worker)
        barred = authority.policies_in_use and self._barring(authority, worker, at_ms)
        offered = frozenset(worker.capabilities.items())
        kind = (worker.pool, worker.ready_topics, offered, allowed, barred)
        if (reach := self._known.get(kind)) is None:
            if len(self._known) >= KINDS_KEPT:
                self._known.clear()
            reach = self._known[kind] = self._work_out(authority, worker, barred)
        return reach

    def _work_out(
        self, authority: Authority, worker: WorkerSnapshot, barred: frozenset[str]
    ) -> Reach:
        if self._by_pool is None:
            self._by_pool = {}
            for topic in authority.topics.values():
                for pool in topic.all_pools:
                    self._by_pool.setdefault(pool, []).append(topic)
        declared = set(worker.ready_topics)
        topics = sorted(
            topic.name
            for topic in self._by_pool.get(worker.pool, ())
            if (not declared or topic.name in declared)
            and topic.placement_policy not in barred
            and not any(topic_obstacles(authority, worker, topic))
        )
        if not topics:
            return NOTHING
        offers = _offers(authority, worker)
        crew = hashlib.sha256(msgspec.json.encode([topics, sorted(offers)])).hexdigest()[:24]
        return Reach(crew, tuple(topics), offers)
