"""Prometheus metrics, made from plain readings when somebody asks. Nothing here runs per job.

A label's values are names from our code, a live replica's id, or a registered topic. Nothing
that a worker or a submitter says becomes one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Final

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from capward.errors import Code
from capward.mesh.api.evidence import LogStatus
from capward.mesh.api.projector import IntakeFill, WorkerCounts
from capward.mesh.base.times import parse_rfc3339
from capward.mesh.policy.authority import Authority
from capward.mesh.protocol.packets import TERMINAL_STATES
from capward.mesh.runtime.settings import SERVICES
from capward.mesh.runtime.status import ReplicaStatus

TOPICS: Final = 2000  # with series of their own; those with the most waiting jobs come first
OTHER: Final = "other"
_CODES: Final = frozenset(Code)
_WARNED: Final = "warned."
# These start at 0. Prometheus sees no increase in a series that first appears with a count.
_EXPECTED_REFUSALS: Final[Mapping[str, tuple[Code, ...]]] = {
    "validator": (Code.UNKNOWN_TOPIC, Code.SCHEMA_VALIDATION_FAILED, Code.OVERLOADED),
    "dispatcher": (Code.SCHEMA_VALIDATION_FAILED, Code.OVERLOADED),
}
_EXPECTED_WARNINGS: Final = (Code.SCHEMA_VALIDATION_FAILED, Code.TOPIC_DEPRECATED)

# Each name, less its prefix and a counter's `_total`, with its type and meaning.
FAMILIES: Final[Mapping[str, tuple[str, str]]] = {
    "ready": ("gauge", "1 if the replica can do its work."),
    "start_time_seconds": ("gauge", "When the replica started, with its version."),
    "backlog": ("gauge", "Packets and requests that wait inside the replica."),
    "cpu_seconds": ("counter", "CPU time that the replica has used."),
    "memory_bytes": ("gauge", "The replica's resident memory."),
    "events": ("counter", "What the replica has handled, by kind."),
    "refusals": ("counter", "Input that was turned away, by code."),
    "warnings": ("counter", "Jobs that passed with a warning, by code."),
    "unregistered_topic_jobs": ("counter", "Jobs refused because their topic is not registered."),
    "job_outcomes": ("counter", "Admitted jobs that have ended, by state."),
    "job_seconds": ("histogram", "From a job's admission to its outcome."),
    "ready_replicas": ("gauge", "Replicas that can do their work."),
    "flag": ("gauge", "1 for the value that each flag has."),
    "topics": ("gauge", "Registered topics that are not disabled."),
    "topics_without_schema": ("gauge", "Those of them that have no input schema."),
    "topics_left_out": ("gauge", "Topics past the limit of those with series of their own."),
    "topic_backlog": ("gauge", "The topic's jobs that wait for a worker."),
    "topic_workers": ("gauge", "Online workers that can get the topic's jobs."),
    "waiting_jobs": ("gauge", "Jobs that wait for a worker, in all topics."),
    "workers": ("gauge", "Online workers, by standing."),
    "workers_unattested": ("gauge", "Online workers without a valid token, let in or not."),
    "workers_without_ready_topics": ("gauge", "Online workers that have named no ready topics."),
    "intake_messages": ("gauge", "Packets in an intake stream."),
    "intake_bytes": ("gauge", "Bytes in an intake stream."),
    "intake_fill_ratio": ("gauge", "How near an intake stream is to its limit, from 0 to 1."),
    "evidence_records": ("gauge", "Records in the evidence log."),
    "evidence_budget_ratio": ("gauge", "The share of the evidence budget that is spent."),
    "evidence_broken": ("gauge", "1 while the evidence log does not fit what was signed."),
    "evidence_archive_failing": ("gauge", "1 if the last automatic archiving failed."),
}

# A family, with any suffix of a histogram after a space; the labels; the value.
Sample = tuple[str, Mapping[str, str], float]


@dataclass
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def text(samples: Iterable[Sample]) -> bytes:
    """In Prometheus's text format."""
    families: dict[str, Metric] = {}
    for full_name, labels, value in samples:
        name, _, suffix = full_name.partition(" ")
        kind, meaning = FAMILIES[name]
        if name not in families:
            families[name] = Metric(f"capward_{name}", meaning, kind)
        suffix = "_total" if kind == "counter" else suffix
        families[name].add_sample(f"capward_{name}{suffix}", dict(labels), value)
    return generate_latest(_Collected(families.values()))


def _by_code(counts: Iterable[tuple[str, int]], expected: Iterable[str]) -> Counter[str]:
    found = Counter(dict.fromkeys(map(str, expected), 0))
    for code, count in counts:
        found[str(code) if code in _CODES else OTHER] += count
    return found


def of_replicas(replicas: Iterable[ReplicaStatus]) -> Iterator[Sample]:
    for replica in replicas:
        who = {"service": replica.service, "replica": replica.id}
        for name, labels, value in _of_replica(replica):
            yield name, {**who, **labels}, value


def _of_replica(replica: ReplicaStatus) -> Iterator[Sample]:
    yield "ready", {}, not replica.waiting_for
    yield "start_time_seconds", {"version": replica.version}, parse_rfc3339(replica.started) / 1000
    yield "backlog", {}, replica.backlog
    yield "cpu_seconds", {}, replica.cpu_seconds
    if replica.memory_bytes is not None:
        yield "memory_bytes", {}, replica.memory_bytes
    warned = []
    for kind, count in replica.counts.items():
        if kind.startswith(_WARNED):
            warned.append((kind.removeprefix(_WARNED), count))
        else:
            yield "events", {"kind": kind}, count
    expected = (Code.INTERNAL_ERROR, *_EXPECTED_REFUSALS.get(replica.service, ()))
    refusals = _by_code(replica.refusals.items(), expected)
    for code, count in refusals.items():
        yield "refusals", {"code": code}, count
    if replica.service == "validator":
        yield "unregistered_topic_jobs", {}, refusals[Code.UNKNOWN_TOPIC]
        for code, count in _by_code(warned, _EXPECTED_WARNINGS).items():
            yield "warnings", {"code": code}, count
    if seconds := replica.job_seconds:
        for state in sorted(TERMINAL_STATES):
            yield "job_outcomes", {"state": state}, replica.outcomes.get(state, 0)
        bounds = [*map(str, seconds.bounds), "+Inf"]
        for bound, count in zip(bounds, accumulate(seconds.counts), strict=True):
            yield "job_seconds _bucket", {"le": bound}, count
        yield "job_seconds _count", {}, sum(seconds.counts)
        yield "job_seconds _sum", {}, seconds.sum


def of_services(replicas: Sequence[ReplicaStatus]) -> Iterator[Sample]:
    """A service that has no replica counts 0, so that a rule can see it."""
    ready = Counter(dict.fromkeys(SERVICES, 0))
    for replica in replicas:
        ready[replica.service] += not replica.waiting_for
    for service, count in ready.items():
        yield "ready_replicas", {"service": service}, count


def of_topics(
    authority: Authority, waiting: Mapping[str, int] | None, census: WorkerCounts | None
) -> Iterator[Sample]:
    """What is unknown is left out: an autoscaler must not take it for an empty queue."""
    topics = [topic for topic in authority.topics.values() if topic.status != "disabled"]
    yield "topics", {}, len(topics)
    yield "topics_without_schema", {}, sum(not topic.input_schema_id for topic in topics)
    yield "topics_left_out", {}, max(0, len(topics) - TOPICS)
    if waiting is not None:
        yield "waiting_jobs", {}, sum(waiting.values())
    depths = waiting or {}
    for name in sorted((t.name for t in topics), key=lambda n: (-depths.get(n, 0), n))[:TOPICS]:
        if waiting is not None:
            yield "topic_backlog", {"topic": name}, waiting.get(name, 0)
        if census:
            yield "topic_workers", {"topic": name}, census.by_topic.get(name, 0)


def of_flags(authority: Authority) -> Iterator[Sample]:
    for name in ("schema_enforcement", "worker_attestation", "worker_readiness_required"):
        yield "flag", {"flag": name, "value": str(getattr(authority.flags, name)).lower()}, 1


def of_workers(census: WorkerCounts) -> Iterator[Sample]:
    for standing, count in census.standings.items():
        yield "workers", {"standing": standing}, count
    yield "workers_unattested", {}, census.unattested
    yield "workers_without_ready_topics", {}, census.without_ready_topics


def of_intakes(intakes: Mapping[str, IntakeFill]) -> Iterator[Sample]:
    for name, fill in intakes.items():
        labels = {"stream": name, "reader": fill.reader}
        yield "intake_messages", labels, fill.messages
        yield "intake_bytes", labels, fill.bytes
        yield "intake_fill_ratio", labels, fill.share


def of_evidence(log: LogStatus) -> Iterator[Sample]:
    yield "evidence_records", {}, log.records
    yield "evidence_budget_ratio", {}, log.stream_bytes / log.budget_bytes
    yield "evidence_broken", {}, bool(log.alert)
    yield "evidence_archive_failing", {}, bool(log.archive_error)
