"""Retrying the Pods that wait.

The scheduler hears nothing of evidence, and leaves an unschedulable Pod for five minutes unless
the Pod changes. So we ask again about the nodes that were refused, and when an answer differs
we annotate the namespace's unbound Pods. That only makes the scheduler try again sooner.
The scheduler ignores the annotation on a Pod for which our filter refused no node.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Final

from capward.errors import CapwardError, Code, RefusedError
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.edge.placement import Why
from capward_kube import names
from capward_kube.cluster import Cluster
from capward_kube.evaluator import NodeVerdict
from capward_kube.node_filter import NodeFilter

FORGET_SECONDS: Final = 400.0  # a Pod that still waits is refused again before this
NEW_REASON_SECONDS: Final = 30.0  # between retries that can only change the reason on the Pods


@dataclass
class _Refusals:
    policy: str
    refused_at: float
    codes: dict[str, frozenset[str]] = field(default_factory=dict)  # by node
    due: bool = False


class PodRetrier:
    def __init__(
        self, cluster: Cluster, node_filter: NodeFilter, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cluster = cluster
        self._node_filter = node_filter
        self._clock = clock
        self._refusals: dict[str, _Refusals] = {}
        self._retried_at: dict[str, float] = {}

    def record_refusals(
        self, namespace: str, policy: str, verdicts: Mapping[str, NodeVerdict]
    ) -> None:
        """Remember the refused nodes, since a Pod of the namespace may now be waiting for them."""
        refused = {node: verdict.codes for node, verdict in verdicts.items() if verdict.reasons}
        if not refused:
            return
        refusals = self._refusals.setdefault(namespace, _Refusals(policy, 0))
        refusals.codes = refused | refusals.codes  # keep the codes that earlier Pods were shown
        refusals.refused_at = self._clock()
        refusals.due |= policy != refusals.policy

    async def recover(self) -> None:
        """Retry every protected namespace once, as an earlier process's refusals are unknown."""
        for namespace in await self._cluster.protected_namespaces():
            self._refusals[namespace] = _Refusals("", self._clock(), due=True)

    async def retry_changed(self) -> None:
        """Retry the Pods whose verdicts changed. One namespace's failure holds up no other."""
        now, failure = self._clock(), None
        self._retried_at = {
            k: at for k, at in self._retried_at.items() if now - at < NEW_REASON_SECONDS
        }
        for namespace, refusals in list(self._refusals.items()):
            try:
                if now - refusals.refused_at > FORGET_SECONDS:
                    del self._refusals[namespace]
                elif refusals.due or await self._verdict_changed(namespace, refusals):
                    await self._retry_pods(namespace)
            except CapwardError as error:
                failure = error
        if failure:
            raise failure

    async def _verdict_changed(self, namespace: str, refusals: _Refusals) -> bool:
        if await self._cluster.policy_of(namespace) != refusals.policy:
            return True
        verdicts, allowed = await self._node_filter.evaluate(
            namespace, refusals.policy, list(refusals.codes)
        )
        if allowed or namespace in self._retried_at:
            return bool(allowed)
        return any(
            verdict.codes != refusals.codes[node] and Why.EVALUATOR_UNAVAILABLE not in verdict.codes
            for node, verdict in verdicts.items()
        )

    async def _retry_pods(self, namespace: str) -> None:
        refusals = self._refusals.pop(namespace)  # first, so that refusals from now on are kept
        annotations = {names.RETRIED: rfc3339(now_ms())}
        try:
            for pod in await self._cluster.unbound_pods(namespace):
                self._retried_at[namespace] = self._clock()
                await self._annotate(namespace, pod, annotations)
        except CapwardError:
            self._refusals.setdefault(namespace, refusals).due = True
            raise

    async def _annotate(self, namespace: str, pod: str, annotations: dict[str, str]) -> None:
        try:
            await self._cluster.annotate(namespace, pod, annotations)
        except RefusedError as error:
            # A Pod that is gone, or that another webhook will not let change, holds up no other.
            if error.code in (Code.OVERLOADED, Code.UNAUTHENTICATED):
                raise
