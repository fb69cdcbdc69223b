"""Applying a policy: deleting the expired Pods, each after its intent is published.

- A delete is sent only after the publisher has returned from that Pod's intent.
- Once any event fails, no further delete is sent.
- No sequence number is used twice: an event that seemed to fail may have been stored.
"""

import uuid
from collections import Counter
from dataclasses import dataclass
from typing import Any, Final

import msgspec

from capward.errors import CapwardError
from capward.mesh.base.errors import ConfigurationError
from capward_reaper.core import events, records
from capward_reaper.core.planning import Clock, plan, utc_now
from capward_reaper.core.policy import Policy
from capward_reaper.core.ports import CredentialSource, Deleter, History, Inventory, Publisher
from capward_reaper.core.records import Answer, Deletion, Durability, Failure, Outcome

DETAIL_CHARACTERS: Final = 500  # however much a server says, the outcome still fits an event


def require_explicit(credentials: records.Credentials) -> None:
    in_cluster = credentials.mode == "in_cluster" and credentials.context is None
    named = credentials.mode == "kubeconfig" and bool(credentials.context)
    if not (credentials.explicit and (in_cluster or named)):
        raise ConfigurationError(
            "deleting needs explicit credentials, and never uses the current context. "
            "Ask for the in-cluster service account, or name both a kubeconfig and a context."
        )


def apply(
    policy: Policy,
    *,
    inventory: Inventory,
    deleter: Deleter,
    credential_source: CredentialSource,
    publisher: Publisher,
    history: History | None = None,
    clock: Clock = utc_now,
) -> records.ApplyReport:
    """Delete the expired Pods of a fresh inventory.

    It raises only before the first event. Later failures are in the report: check `status`.
    """
    durability = _declared_durability(publisher)
    credentials = credential_source.credentials
    require_explicit(credentials)
    planned = plan(policy, inventory=inventory, history=history, clock=clock)
    chosen = [each for each in planned.pods if each.action is records.Action.DELETE]
    operation = events.operation_id(policy, credentials, (each.pod for each in chosen))
    run_events = _RunEvents(publisher, clock, policy.namespace, operation, str(uuid.uuid4()))
    deletions: list[Deletion] = []
    if run_events.publish(
        events.OperationStarted,
        policy=policy,
        credentials=credentials,
        evidence_durability=durability,
        selected=len(chosen),
    ):
        deletions = _delete_each(chosen, deleter, run_events)
        counts = Counter(each.outcome for each in deletions)
        run_events.publish(
            events.OperationCompleted,
            status="failed" if run_events.failure or _failure(deletions) else "succeeded",
            evidence_status=run_events.status,
            outcomes={outcome.value: counts[outcome] for outcome in Outcome},
            not_attempted=len(chosen) - len(deletions),
        )
    failure = run_events.failure or _failure(deletions)
    return records.ApplyReport(
        time=planned.time,
        policy=policy,
        credentials=credentials,
        pods=planned.pods,
        earlier_intents=planned.earlier_intents,
        more_earlier_intents=planned.more_earlier_intents,
        operation_id=operation,
        run_id=run_events.run_id,
        status="failed" if failure else "succeeded",
        evidence_status=run_events.status,
        evidence_durability=durability,
        deletions=tuple(deletions),
        not_attempted=tuple(each.pod for each in chosen[len(deletions) :]),
        failure=failure,
    )


def _declared_durability(publisher: Publisher) -> Durability:
    try:
        return Durability(publisher.durability)
    except (AttributeError, ValueError):
        raise ConfigurationError(
            "apply needs a publisher whose durability is process_ordered or durable_acknowledged"
        ) from None


@dataclass
class _RunEvents:
    """Numbers one run's events, and keeps the first failure to publish one."""

    publisher: Publisher
    clock: Clock
    namespace: str
    operation_id: str
    run_id: str
    sequence: int = 0
    failure: Failure | None = None

    @property
    def status(self) -> records.EvidenceStatus:
        return "incomplete" if self.failure else "complete"

    def publish(self, kind: type[events.AnyEvent], **fields: Any) -> bool:
        self.sequence += 1
        try:
            event = kind(
                operation_id=self.operation_id,
                run_id=self.run_id,
                sequence=self.sequence,
                time=self.clock(),
                namespace=self.namespace,
                **fields,
            )
            document = msgspec.to_builtins(event)
            events.check_size(document)
            self.publisher.publish(document)
        except Exception as error:  # whatever a publisher raises, the caller needs the report
            message = f"{kind.__struct_config__.tag} was not published: {_cause(error)}"
            self.failure = self.failure or Failure("evidence_failed", message)
            return False
        return True


def _delete_each(
    chosen: list[records.Verdict], deleter: Deleter, run_events: _RunEvents
) -> list[Deletion]:
    deletions = []
    for each in chosen:
        if not run_events.publish(
            events.DeleteIntent, pod=each.pod, phase=each.phase, finished_at=each.finished_at
        ):
            break
        answer = _delete(deleter, run_events.namespace, each.pod)
        published = run_events.publish(
            events.DeleteOutcome, pod=each.pod, outcome=answer.outcome, detail=answer.detail
        )
        deletions.append(Deletion(each.pod, answer.outcome, answer.detail, published))
        # A refusal does not stop the run: one protected Pod would block all younger ones for good.
        if not published or answer.unreachable or answer.outcome is Outcome.UNKNOWN:
            break
    return deletions


def _delete(deleter: Deleter, namespace: str, pod: records.PodRef) -> Answer:
    try:
        answer = deleter.delete(namespace, pod)
        return Answer(Outcome(answer.outcome), _truncated(answer.detail), answer.unreachable)
    except Exception as error:  # the request may have left before this
        return Answer(Outcome.UNKNOWN, _cause(error))


def _failure(deletions: list[Deletion]) -> Failure | None:
    if deletions and (last := deletions[-1]).outcome is Outcome.UNKNOWN:
        return Failure("delete_unknown", f"{last.pod.name} may or may not be gone: {last.detail}")
    if failed := [each for each in deletions if each.outcome is Outcome.FAILED]:
        others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        message = f"{failed[0].pod.name}{others} could not be deleted: {failed[0].detail}"
        return Failure("delete_failed", message)
    return None


def _cause(error: Exception) -> str:
    """The text of a foreign exception may hold a token, so only its type is reported."""
    return _truncated(str(error)) if isinstance(error, CapwardError) else type(error).__name__


def _truncated(text: str) -> str:
    return text[:DETAIL_CHARACTERS].encode(errors="replace").decode()
