"""The metrics that describe the whole mesh, which only the gateway serves.

What a service that is down would have measured is left out, never given as 0: an autoscaler must
not take it for an empty queue. A `topic` label is always a registered name.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from prometheus_client.core import GaugeMetricFamily, Metric

from capward.mesh.api.evidence import LogStatus
from capward.mesh.api.projector import IntakeFill, WorkerCounts
from capward.mesh.policy.records import Flags, TopicRegistration
from capward.mesh.runtime.metrics import ReplicaCollector
from capward.mesh.runtime.settings import SERVICES
from capward.mesh.runtime.status import ReplicaStatus

MAX_TOPICS: Final = 2000  # with series of their own; those with the most waiting jobs come first
_FLAGS: Final = ("schema_enforcement", "worker_attestation", "worker_readiness_required")


@dataclass(frozen=True)
class MeshCollector:
    """Collects one scrape. A reading is None if the service that has it did not answer."""

    topics: Sequence[TopicRegistration]
    flags: Flags
    replicas: Sequence[ReplicaStatus] = ()
    waiting: Mapping[str, int] | None = None
    workers: WorkerCounts | None = None
    intakes: Mapping[str, IntakeFill] | None = None
    log: LogStatus | None = None

    def collect(self) -> Iterator[Metric]:
        return (family for family in self.families() if family.samples)

    def families(self) -> Iterator[Metric]:
        """Every family, also those that this scrape has no sample for."""
        yield self._ready_replicas()
        yield from ReplicaCollector(self.replicas).families()
        yield self._flags()
        yield from self._topics()
        yield from self._workers()
        yield from self._intakes()
        yield from self._evidence()

    def _ready_replicas(self) -> Metric:
        family = _gauge("ready_replicas", "Replicas that can do their work.", labels=["service"])
        ready = Counter(dict.fromkeys(SERVICES, 0))  # so that an alert sees a service that is down
        for replica in self.replicas:
            ready[replica.service] += not replica.waiting_for
        for service, count in ready.items():
            family.add_metric([service], count)
        return family

    def _flags(self) -> Metric:
        family = _gauge("flag", "1 for the value that each flag has.", labels=["flag", "value"])
        for name in _FLAGS:
            family.add_metric([name, str(getattr(self.flags, name)).lower()], 1)
        return family

    def _topics(self) -> Iterator[Metric]:
        topics = [topic for topic in self.topics if topic.status != "disabled"]
        yield _gauge("topics", "Registered topics that are not disabled.", len(topics))
        yield _gauge(
            "topics_without_schema",
            "Those of them that have no input schema.",
            sum(not topic.input_schema_id for topic in topics),
        )
        yield _gauge(
            "topics_left_out",
            "Topics past the limit of those with series of their own.",
            max(0, len(topics) - MAX_TOPICS),
        )
        total = None if self.waiting is None else sum(self.waiting.values())
        yield _gauge("waiting_jobs", "Jobs that wait for a worker, in all topics.", total)
        backlog = _gauge(
            "topic_backlog", "The topic's jobs that wait for a worker.", labels=["topic"]
        )
        workers = _gauge(
            "topic_workers", "Online workers that can get the topic's jobs.", labels=["topic"]
        )
        waiting = self.waiting or {}
        names = sorted((topic.name for topic in topics), key=lambda n: (-waiting.get(n, 0), n))
        for name in names[:MAX_TOPICS]:
            if self.waiting is not None:
                backlog.add_metric([name], waiting.get(name, 0))
            if self.workers:
                workers.add_metric([name], self.workers.by_topic.get(name, 0))
        yield from (backlog, workers)

    def _workers(self) -> Iterator[Metric]:
        counts = self.workers
        standings = _gauge("workers", "Online workers, by standing.", labels=["standing"])
        for standing, count in counts.standings.items() if counts else ():
            standings.add_metric([standing], count)
        yield standings
        yield _gauge(
            "workers_unattested",
            "Online workers without a valid token, let in or not.",
            counts.unattested if counts else None,
        )
        yield _gauge(
            "workers_without_ready_topics",
            "Online workers that have named no ready topics.",
            counts.without_ready_topics if counts else None,
        )

    def _intakes(self) -> Iterable[Metric]:
        labels = ["stream", "reader"]
        messages = _gauge("intake_messages", "Packets in an intake stream.", labels=labels)
        size = _gauge("intake_bytes", "Bytes in an intake stream.", labels=labels)
        ratio = _gauge(
            "intake_fill_ratio",
            "How near an intake stream is to its limit, from 0 to 1.",
            labels=labels,
        )
        for stream, fill in (self.intakes or {}).items():
            messages.add_metric([stream, fill.reader], fill.messages)
            size.add_metric([stream, fill.reader], fill.bytes)
            ratio.add_metric([stream, fill.reader], fill.share)
        return messages, size, ratio

    def _evidence(self) -> Iterator[Metric]:
        log = self.log
        yield _gauge(
            "evidence_records", "Records in the evidence log.", log.records if log else None
        )
        yield _gauge(
            "evidence_budget_ratio",
            "The share of the evidence budget that is spent.",
            log.stream_bytes / log.budget_bytes if log else None,
        )
        yield _gauge(
            "evidence_broken",
            "1 while the evidence log does not fit what was signed.",
            bool(log.alert) if log else None,
        )
        yield _gauge(
            "evidence_archive_failing",
            "1 if the last automatic archiving failed.",
            bool(log.archive_error) if log else None,
        )


def _gauge(
    name: str, meaning: str, value: float | None = None, labels: Sequence[str] | None = None
) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"capward_{name}", meaning, value, labels)
