"""The protocols through which the rules reach a cluster and an evidence store."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from capward_reaper.core.events import Event
from capward_reaper.core.records import Answer, Credentials, Durability, Intent, Pod, PodRef


class Inventory(Protocol):
    def pods(self, namespace: str, selector: str) -> Iterable[Pod]:
        """Every matching Pod as it is now, or an exception. Never an incomplete list."""

    def find(self, namespace: str, name: str) -> Pod | None:
        """The Pod that has this name now, whatever its labels."""


class Deleter(Protocol):
    def delete(self, namespace: str, pod: PodRef) -> Answer:
        """Send one request, conditional on the uid and resource version. Never resend it."""


class CredentialSource(Protocol):
    @property
    def credentials(self) -> Credentials: ...


class Publisher(Protocol):
    @property
    def durability(self) -> Durability: ...

    def publish(self, event: Event) -> None:
        """Return only once the event is as safe as `durability` says. Otherwise raise."""


class DurableSink(Protocol):
    def store(self, event: Event) -> Mapping[str, Any]:
        """Store it, then return a receipt with `operation_id`, `sequence` and `digest`."""


class History(Protocol):
    def open_intents(self, namespace: str) -> Iterable[Intent]:
        """Stored intents that have no outcome, newest first."""
