"""The verdict on each Pod. Plan and apply both use it, so a preview cannot differ."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Final

from capward_reaper.core.policy import Policy, Requirement, requirements
from capward_reaper.core.records import Action, Pod, Reason, Verdict

_FINISHED: Final = ("Succeeded", "Failed")
_UNFINISHED: Final = ("Pending", "Running")
_KEPT: Final = (Reason.OVER_LIMIT, Reason.TOO_YOUNG, Reason.NOT_FINISHED, Reason.TERMINATING)
_ACTIONS: Final = {Reason.EXPIRED: Action.DELETE} | dict.fromkeys(_KEPT, Action.KEEP)
_EPOCH: Final = datetime.fromtimestamp(0, UTC)
_NEVER: Final = datetime.max.replace(tzinfo=UTC)


def select(pods: Iterable[Pod], policy: Policy, now: datetime) -> tuple[Verdict, ...]:
    """One verdict for each Pod, oldest first, in whatever order they were listed."""
    listed = sorted(pods, key=lambda pod: (_finish(pod) or _NEVER, pod.name, pod.uid))
    names = Counter(pod.name for pod in listed)
    wanted = requirements(policy.selector)
    verdicts, remaining = [], policy.limit
    for pod in listed:
        reason = Reason.LISTED_TWICE if names[pod.name] > 1 else _reason(pod, policy, wanted, now)
        if reason is Reason.EXPIRED and (remaining := remaining - 1) < 0:
            reason = Reason.OVER_LIMIT
        action = _ACTIONS.get(reason, Action.DOUBTFUL)
        verdicts.append(Verdict(pod.ref, pod.phase, _finish(pod), action, reason))
    return tuple(verdicts)


def _finish(pod: Pod) -> datetime | None:
    """Container runtimes write the epoch for a time that they do not know."""
    moment = pod.finished_at
    return moment if moment and moment.tzinfo and moment > _EPOCH else None


def _reason(pod: Pod, policy: Policy, wanted: Sequence[Requirement], now: datetime) -> Reason:
    if pod.namespace != policy.namespace or not all(each.holds(pod.labels) for each in wanted):
        return Reason.OUT_OF_SCOPE
    if not (pod.name and pod.uid and pod.resource_version):
        return Reason.IDENTITY_MISSING
    if pod.terminating:
        return Reason.TERMINATING
    if pod.phase not in _FINISHED:
        return Reason.NOT_FINISHED if pod.phase in _UNFINISHED else Reason.PHASE_UNKNOWN
    if pod.container_running:
        return Reason.CONTAINER_RUNNING
    if (finished := _finish(pod)) is None:
        return Reason.FINISH_TIME_UNKNOWN
    if finished > now:
        return Reason.FINISHED_IN_FUTURE
    if now - finished < timedelta(seconds=policy.min_age_seconds):
        return Reason.TOO_YOUNG
    return Reason.EXPIRED
