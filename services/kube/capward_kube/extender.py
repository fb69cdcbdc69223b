"""The scheduler's three calls.

A Pod is bound only to a node that passed its filter, whose UID and incarnation are still those
that were filtered, that the evaluator allows again, and after the intent is stored.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Final

import msgspec
import structlog
import tenacity

from capward.errors import CapwardError, Code, RefusedError, UnavailableError
from capward.mesh.base import tasks
from capward.mesh.base.times import now_ms, parse_rfc3339
from capward.mesh.edge.placement import Binding, Candidate, Why
from capward_kube import names
from capward_kube.cluster import Cluster
from capward_kube.evaluator import EvaluatorClient, NodeVerdict, verdict_for_error
from capward_kube.node_filter import NodeFilter, explain, verdict_without_policy
from capward_kube.object_metadata import Object
from capward_kube.pod_retries import PodRetrier

EXPLAINED_NODES: Final = 10  # with more, only codes: the scheduler joins all distinct texts
REMEMBERED_PODS: Final = 1000  # between filter and bind; a Pod that is forgotten starts again
REMEMBERED_NODES: Final = 500_000  # the total over all remembered Pods
BINDINGS_AT_ONCE: Final = 8
QUEUE_SECONDS: Final = 5.0
OUTCOME_PAUSES_SECONDS: Final = (0.5, 2, 5, 15, 30)  # between tries to store a binding's outcome

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=253)]

log = structlog.get_logger()


class FilterCall(msgspec.Struct, rename="pascal"):
    pod: Object
    node_names: list[Name]


class PreemptCall(msgspec.Struct, rename="pascal"):
    pod: Object
    node_name_to_meta_victims: dict[Name, msgspec.Raw]


class BindCall(msgspec.Struct, rename="pascal"):
    pod_name: Name
    pod_namespace: Name
    node: Name
    pod_uid: Name = msgspec.field(name="PodUID")


class Extender:
    def __init__(
        self,
        cluster: Cluster,
        evaluator: EvaluatorClient,
        node_filter: NodeFilter,
        retrier: PodRetrier,
        counts: Counter[str],
    ) -> None:
        self._counts = counts
        self._cluster = cluster
        self._evaluator = evaluator
        self._node_filter = node_filter
        self._retrier = retrier
        self._passed: dict[str, dict[str, Candidate]] = {}  # by Pod UID, the oldest first
        self._binding_slots = asyncio.Semaphore(BINDINGS_AT_ONCE)
        self._outcome_tasks: set[asyncio.Task[None]] = set()

    async def filter(self, call: FilterCall) -> dict[str, Any]:
        pod = call.pod.metadata
        self._passed.pop(pod.uid, None)
        try:
            policy = await self._cluster.policy_of(pod.namespace)
        except CapwardError as error:
            self._counts["filter_failed"] += 1
            return {"NodeNames": [], "Error": f"TENANT_UNRESOLVED: {error}"}
        verdicts, allowed = await self._node_filter.evaluate(pod.namespace, policy, call.node_names)
        self._counts[_filter_event(verdicts, allowed)] += 1
        if allowed:
            self._remember(pod.uid, allowed)
        else:
            self._retrier.record_refusals(pod.namespace, policy, verdicts)
        brief = len(verdicts) - len(allowed) > EXPLAINED_NODES
        return {
            "NodeNames": list(allowed),
            # Unresolvable, because evicting other Pods changes no verdict.
            "FailedAndUnresolvableNodes": {
                node: explain(verdict, brief=brief)
                for node, verdict in verdicts.items()
                if node not in allowed
            },
        }

    async def preempt(self, call: PreemptCall) -> dict[str, Any]:
        """A failure is raised, because the answer has no field for an error."""
        namespace, victims = call.pod.metadata.namespace, call.node_name_to_meta_victims
        policy = await self._cluster.policy_of(namespace)
        verdicts, allowed = await self._node_filter.evaluate(namespace, policy, victims)
        if not allowed:
            self._retrier.record_refusals(namespace, policy, verdicts)
        return {"NodeNameToMetaVictims": {node: victims[node] for node in allowed}}

    async def bind(self, call: BindCall) -> dict[str, Any]:
        filtered = self._passed.pop(call.pod_uid, {}).get(call.node)
        about = {"namespace": call.pod_namespace, "pod": call.pod_name, "node": call.node}
        try:
            async with asyncio.timeout(QUEUE_SECONDS):
                await self._binding_slots.acquire()
        except TimeoutError:
            self._counts["not_bound"] += 1
            return {"Error": f"{Code.OVERLOADED}: too many Pods are being bound at once"}
        try:
            intent = await self._store_intent(call, filtered)
            await self._bind(call, intent)
        except CapwardError as error:
            self._counts["not_bound"] += 1
            log.info("not bound", **about, cause=str(error))
            return {"Error": str(error)}
        finally:
            self._binding_slots.release()
        self._counts["bound"] += 1
        log.info("bound", **about, operation=intent.operation, profile=intent.decision.profile)
        return {"Error": ""}

    async def drain(self, seconds: float) -> None:
        if self._outcome_tasks:
            await asyncio.wait(self._outcome_tasks, timeout=seconds)
        await tasks.end(self._outcome_tasks)

    def _remember(self, pod_uid: str, allowed: dict[str, Candidate]) -> None:
        passed = self._passed
        passed[pod_uid] = allowed
        while len(passed) > REMEMBERED_PODS or sum(map(len, passed.values())) > REMEMBERED_NODES:
            del passed[next(iter(passed))]

    async def _store_intent(self, call: BindCall, filtered: Candidate | None) -> Binding:
        if filtered is None:
            message = "this replica did not pass the node for this Pod"
            raise RefusedError("NODE_NOT_FILTERED", message)
        if not (policy := await self._cluster.policy_of(call.pod_namespace)):
            raise CapwardError(explain(verdict_without_policy(call.pod_namespace)))
        node = await self._cluster.node(call.node)
        if node.node_uid != filtered.node_uid:
            raise RefusedError(Why.NODE_UID_CHANGED, "the Node was replaced after the filter")
        if node.incarnation not in ("", filtered.incarnation):
            raise RefusedError(Why.INCARNATION_CHANGED, "the Node started again after the filter")
        pod = {"namespace": call.pod_namespace, "pod": call.pod_name, "pod_uid": call.pod_uid}
        try:
            intent = await self._evaluator.store_intent(policy, filtered, pod)
        except CapwardError as error:
            raise CapwardError(explain(verdict_for_error(error))) from None
        if (verdict := NodeVerdict.of(intent.decision)).reasons:
            raise CapwardError(explain(verdict))
        if not intent.operation:
            raise RefusedError(Why.EVALUATOR_UNAVAILABLE, "the intent to bind was not stored")
        return intent

    async def _bind(self, call: BindCall, intent: Binding) -> None:
        decision = intent.decision
        annotations = {
            names.POLICY: decision.policy,
            names.PROFILE: decision.profile,
            names.EVIDENCE: decision.evidence_digest,
            names.OPERATION: intent.operation,
        }
        result, code = "unknown", str(Code.UNAVAILABLE)
        try:
            if decision.valid_until and parse_rfc3339(decision.valid_until) < now_ms():
                raise RefusedError(Why.EVIDENCE_STALE, "the verdict expired before it was used")
            await self._cluster.bind(
                call.pod_namespace, call.pod_name, call.pod_uid, call.node, annotations
            )
            result, code = "bound", ""
        except RefusedError as error:
            result, code = "failed", error.code
            raise
        finally:
            task = asyncio.create_task(self._store_outcome(intent.operation, result, code))
            self._outcome_tasks.add(task)
            task.add_done_callback(self._outcome_tasks.discard)

    async def _store_outcome(self, operation: str, result: str, code: str) -> None:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((RefusedError, UnavailableError)),
            stop=tenacity.stop_after_attempt(len(OUTCOME_PAUSES_SECONDS) + 1),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, OUTCOME_PAUSES_SECONDS)),
            reraise=True,
        )
        cause = "kube stopped"
        try:
            await retrying(self._evaluator.store_outcome, operation, result, code)
            cause = ""
        except (RefusedError, UnavailableError) as error:
            cause = str(error)
        finally:
            if cause:
                self._counts["outcome_not_stored"] += 1
                log.error("outcome not stored", operation=operation, result=result, cause=cause)


def _filter_event(verdicts: Mapping[str, NodeVerdict], allowed: Collection[str]) -> str:
    if allowed:
        return "filter_passed"
    unavailable = any(Why.EVALUATOR_UNAVAILABLE in each.codes for each in verdicts.values())
    return "filter_failed" if unavailable else "filter_refused"
