"""The evaluator's verdicts on workers' nodes, as the dispatcher and the projector follow them.

No policy is read here. A decision is only checked for being about today's policy, and alive.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Final

from capward.errors import RefusedError, UnavailableError
from capward.mesh.base.times import now_ms, parse_rfc3339
from capward.mesh.edge.placement import (
    Candidate,
    Decision,
    FilterNodes,
    NodeReported,
    Why,
    digest_of,
    undecided,
)
from capward.mesh.policy import attestation
from capward.mesh.policy.authority import DEFAULT, POLICIES, TOPICS, WORKERS, Authority, Change
from capward.mesh.protocol.workers import Standing, WorkerSnapshot
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service

ASK_SECONDS: Final = 1.5
SURVEY_SECONDS: Final = 2.0  # between questions about every node
NEWS_SECONDS: Final = 0.05  # news of several nodes shares a question

_digest: Final = lru_cache(maxsize=1024)(digest_of)


def node_of(authority: Authority, worker_id: str) -> str:
    credential = authority.credential_for(worker_id)
    return (credential and credential.node) or ""


class Verdicts:
    def __init__(self) -> None:
        self.known: dict[tuple[str, str], Decision] = {}  # by policy and node

    def on(self, authority: Authority, worker: WorkerSnapshot, policy: str, at_ms: int) -> Decision:
        """Allow only if that still holds."""
        settings, node = authority.placement, node_of(authority, worker.worker_id)
        missing = ""
        if not node:
            missing = (
                f"no credential names the node of {worker.worker_id}. Give it one with --node."
            )
        elif attestation.rejudge(authority, worker, at_ms).standing is not Standing.ATTESTED:
            missing = f"{worker.worker_id} is not attested, so it may be on any node"
        if missing:
            return undecided(settings, policy, "", Why.EVIDENCE_MISSING, missing)
        found, rules = self.known.get((policy, node)), authority.policies.get(policy)
        if found and found.verdict != "allow":
            return found
        if not (found and rules) or (found.policy_digest, found.profile) != (
            _digest(rules),
            settings.profile,
        ):
            message = f"the evaluator has yet to judge node {node}"
            return undecided(settings, policy, node, Why.EVALUATOR_UNAVAILABLE, message)
        if not found.valid_until or at_ms >= parse_rfc3339(found.valid_until):
            message = f"the evidence on node {node} ran out at {found.valid_until}"
            return undecided(settings, policy, node, Why.EVIDENCE_STALE, message)
        return found

    def barring(self, authority: Authority, worker: WorkerSnapshot, at_ms: int) -> frozenset[str]:
        """The policies whose topics the worker may not get."""
        if authority.placement.mode != "enforce":
            return frozenset()
        return frozenset(
            policy
            for policy in authority.policies_in_use
            if self.on(authority, worker, policy, at_ms).verdict != "allow"
        )


class VerdictFollower(Verdicts):
    """Asks nothing while no topic names a policy."""

    def __init__(self, service: Service, registry: RegistryCopy) -> None:
        super().__init__()
        self.on_change: Callable[[set[str]], None] = lambda nodes: None
        self.answered = True  # the evaluator's last question was
        self._service = service
        self._registry = registry
        self._news: set[str] = set()
        self._as_of: dict[tuple[str, str], float] = {}  # no answer to an earlier question counts
        self._survey_at = 0.0
        self._wake = asyncio.Event()

    async def open(self) -> None:
        self._registry.on_change(self._on_authority)
        await self._service.bus.listen(NodeReported, self._on_report)
        self._service.repeat(self._step, NEWS_SECONDS)

    def on_nodes(self, nodes: Collection[str], worker_ids: Iterable[str]) -> list[str]:
        return [each for each in worker_ids if node_of(self._registry.authority, each) in nodes]

    def _on_authority(self, changes: list[Change] | None) -> None:
        sections = (DEFAULT, POLICIES, TOPICS, WORKERS)
        if changes is None or any(change.section in sections for change in changes):
            self._survey_at = 0
            self._wake.set()

    async def _on_report(self, news: NodeReported) -> None:
        now = news.node
        keys = [(policy, now.node) for policy in self._registry.authority.policies_in_use]
        if not keys:
            return
        held = [found for key in keys if (found := self.known.get(key))]
        if any(
            (each.node_uid, each.incarnation) != (now.node_uid, now.incarnation) for each in held
        ):
            for key in keys:
                self._as_of[key] = time.monotonic()
                self.known.pop(key, None)
            self.on_change({now.node})
        self._news.add(now.node)
        self._wake.set()

    async def _step(self) -> None:
        authority = self._registry.authority
        if not authority.policies_in_use:
            self.known.clear()
        with suppress(TimeoutError):
            due = self._survey_at - time.monotonic() if authority.policies_in_use else None
            await asyncio.wait_for(self._wake.wait(), due)
        self._wake.clear()
        authority, nodes, self._news = self._registry.authority, self._news, set()
        if not authority.policies_in_use:
            return
        if time.monotonic() >= self._survey_at:
            self._survey_at = time.monotonic() + SURVEY_SECONDS
            holders = authority.credentials.values()
            nodes = {each.node for each in holders if each.node and not each.revoked_at}
            self.known = {
                (policy, node): found
                for (policy, node), found in self.known.items()
                if node in nodes and policy in authority.policies_in_use
            }
            self._as_of = {key: at for key, at in self._as_of.items() if key[1] in nodes}
        await asyncio.gather(*(self.ask(policy, nodes) for policy in authority.policies_in_use))

    async def ask(self, policy: str, nodes: Collection[str]) -> None:
        """Bring these verdicts up to date. Without an answer they become indeterminate."""
        if not nodes:
            return
        asked_at, question = time.monotonic(), FilterNodes(policy, list(map(Candidate, nodes)))
        try:
            decisions = await self._service.bus.ask(question, ASK_SECONDS)
            self.answered = True
        except (RefusedError, UnavailableError) as error:
            self.answered = isinstance(error, RefusedError)
            code = Why.RULE_ERROR if self.answered else Why.EVALUATOR_UNAVAILABLE
            settings = self._registry.authority.placement
            decisions = [undecided(settings, policy, node, code, str(error)) for node in nodes]
        changed, now = set(), now_ms()
        for decision in decisions:
            key = (policy, decision.node)
            if self._as_of.get(key, 0) > asked_at:
                continue
            old = self.known.get(key)
            self.known[key], self._as_of[key] = decision, asked_at
            lapsed = old and old.valid_until and parse_rfc3339(old.valid_until) <= now
            if old is None or lapsed or _terms(old) != _terms(decision):
                changed.add(decision.node)
        if changed:
            self.on_change(changed)


def _terms(decision: Decision) -> tuple[str, ...]:
    return decision.verdict, decision.policy_digest, decision.profile
