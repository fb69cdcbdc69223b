"""Deletes finished Kubernetes Pods, each only after its intent has been published."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from capward.mesh.base.errors import ConfigurationError
from capward_reaper.core.applying import apply
from capward_reaper.core.events import PublicationError, digest
from capward_reaper.core.planning import plan
from capward_reaper.core.policy import Policy
from capward_reaper.core.ports import (
    CredentialSource,
    Deleter,
    DurableSink,
    History,
    Inventory,
    Publisher,
)
from capward_reaper.core.records import (
    Answer,
    ApplyReport,
    Credentials,
    Durability,
    Intent,
    Outcome,
    PlanReport,
    Pod,
    PodRef,
)
from capward_reaper.publishers import AcknowledgedPublisher, JsonLinesPublisher

if TYPE_CHECKING:
    from capward_reaper.cluster import Cluster
    from capward_reaper.collector import Collector
    from capward_reaper.manifests import render

__all__ = [
    "AcknowledgedPublisher",
    "Answer",
    "ApplyReport",
    "Cluster",
    "Collector",
    "ConfigurationError",
    "CredentialSource",
    "Credentials",
    "Deleter",
    "Durability",
    "DurableSink",
    "History",
    "Intent",
    "Inventory",
    "JsonLinesPublisher",
    "Outcome",
    "PlanReport",
    "Pod",
    "PodRef",
    "Policy",
    "PublicationError",
    "Publisher",
    "apply",
    "digest",
    "plan",
    "render",
]

if not TYPE_CHECKING:
    _ADAPTERS = {"Cluster": "cluster", "Collector": "collector", "render": "manifests"}

    def __getattr__(name: str) -> Any:
        """Adapters load on first use, so that importing the core loads no HTTP client."""
        if name not in _ADAPTERS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_ADAPTERS[name]}"), name)
