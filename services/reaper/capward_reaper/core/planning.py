"""Planning, which only reads: a verdict on each Pod, and the open intents of earlier runs."""

from collections.abc import Callable
from datetime import UTC, datetime
from itertools import islice
from typing import Final

from capward_reaper.core.policy import Policy
from capward_reaper.core.ports import CredentialSource, History, Inventory
from capward_reaper.core.records import EarlierIntent, Intent, PlanReport, Presence
from capward_reaper.core.selection import select

EARLIER_INTENTS: Final = 100  # each costs a request to the cluster

Clock = Callable[[], datetime]


def utc_now() -> datetime:
    return datetime.now(UTC)


def plan(
    policy: Policy,
    *,
    inventory: Inventory,
    credential_source: CredentialSource | None = None,
    history: History | None = None,
    clock: Clock = utc_now,
) -> PlanReport:
    """Say what `apply` would do. It deletes nothing and publishes nothing."""
    earlier, more = None, False
    if history is not None:
        intents = list(islice(history.open_intents(policy.namespace), EARLIER_INTENTS + 1))
        earlier = tuple(_look_up(each, inventory) for each in intents[:EARLIER_INTENTS])
        more = len(intents) > EARLIER_INTENTS
    pods = list(inventory.pods(policy.namespace, policy.selector))
    now = clock()
    return PlanReport(
        time=now,
        policy=policy,
        credentials=None if credential_source is None else credential_source.credentials,
        pods=select(pods, policy, now),
        earlier_intents=earlier,
        more_earlier_intents=more,
    )


def _look_up(intent: Intent, inventory: Inventory) -> EarlierIntent:
    """Look by name: a Pod that this run's selector does not match may still exist."""
    pod = inventory.find(intent.namespace, intent.pod.name)
    if pod is None:
        presence = Presence.ABSENT
    elif pod.uid != intent.pod.uid:
        presence = Presence.REPLACED
    else:
        presence = Presence.TERMINATING if pod.terminating else Presence.PRESENT
    return EarlierIntent(intent.operation_id, intent.run_id, intent.namespace, intent.pod, presence)
