"""Retrying the Pods that wait.

The scheduler hears nothing of evidence, and leaves an unschedulable Pod for five minutes unless
the Pod changes. So we ask again about the nodes that were refused, and when an answer differs
we annotate the namespace's unbound Pods. This only hurries the scheduler; it allows nothing.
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
from capward_kube.evaluator import Ruling
from capward_kube.judging import Judge

FORGET_SECONDS: Final = 400.0  # a Pod that still waits is refused again before this
REWORD_SECONDS: Final = 30.0  # between retries that can only change the reason on the Pods


@dataclass
class _Wait:
    policy: str
    noted_at: float
    refused: dict[str, frozenset[str]] = field(default_factory=dict)  # codes by node
    due: bool = False


class Waiting:
    def __init__(
        self, cluster: Cluster, judge: Judge, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cluster = cluster
        self._judge = judge
        self._clock = clock
        self._waits: dict[str, _Wait] = {}
        self._woken_at: dict[str, float] = {}

    def note(self, namespace: str, policy: str, rulings: Mapping[str, Ruling]) -> None:
        """A Pod of the namespace may be left waiting by these."""
        refused = {node: ruling.codes for node, ruling in rulings.items() if ruling.reasons}
        if not refused:
            return
        wait = self._waits.setdefault(namespace, _Wait(policy, 0))
        wait.refused = refused | wait.refused  # what earlier Pods were told must be kept
        wait.noted_at = self._clock()
        wait.due |= policy != wait.policy

    async def recover(self) -> None:
        """What an earlier process refused is not known, so everything is due once."""
        for namespace in await self._cluster.protected_namespaces():
            self._waits[namespace] = _Wait("", self._clock(), due=True)

    async def review(self) -> None:
        """One round. A failure in one namespace is raised after the others had their turn."""
        now, failure = self._clock(), None
        self._woken_at = {k: at for k, at in self._woken_at.items() if now - at < REWORD_SECONDS}
        for namespace, wait in list(self._waits.items()):
            try:
                if now - wait.noted_at > FORGET_SECONDS:
                    del self._waits[namespace]
                elif wait.due or await self._has_news(namespace, wait):
                    await self._wake(namespace)
            except CapwardError as error:
                failure = error
        if failure:
            raise failure

    async def _has_news(self, namespace: str, wait: _Wait) -> bool:
        if await self._cluster.policy_of(namespace) != wait.policy:
            return True
        rulings, allowed = await self._judge.rule(namespace, wait.policy, list(wait.refused))
        if allowed or namespace in self._woken_at:
            return bool(allowed)
        return any(
            ruling.codes != wait.refused[node] and Why.EVALUATOR_UNAVAILABLE not in ruling.codes
            for node, ruling in rulings.items()
        )

    async def _wake(self, namespace: str) -> None:
        wait = self._waits.pop(namespace)  # first, so that refusals from now on are kept
        mark = {names.RETRIED: rfc3339(now_ms())}
        try:
            for pod in await self._cluster.unbound_pods(namespace):
                self._woken_at[namespace] = self._clock()
                await self._touch(namespace, pod, mark)
        except CapwardError:
            self._waits.setdefault(namespace, wait).due = True
            raise

    async def _touch(self, namespace: str, pod: str, mark: dict[str, str]) -> None:
        try:
            await self._cluster.annotate(namespace, pod, mark)
        except RefusedError as error:
            # A Pod that is gone, or that another webhook will not let change, holds up no other.
            if error.code in (Code.OVERLOADED, Code.UNAUTHENTICATED):
                raise
