"""Counting the fleet, for metrics. No I/O."""

from collections import Counter
from collections.abc import Iterable

from capward.mesh.api.projector import WorkerCounts
from capward.mesh.policy.attestation import TOKEN_FAULTS
from capward.mesh.protocol.workers import Standing, WorkerSnapshot


def count_workers(workers: Iterable[WorkerSnapshot]) -> WorkerCounts:
    online = [worker for worker in workers if worker.liveness]
    let_in = [worker for worker in online if worker.standing != Standing.REFUSED]
    standings = Counter(worker.standing for worker in online)
    by_topic: Counter[str] = Counter()
    # Most workers have the same few lists, which may be long.
    for topics, count in Counter(worker.topics for worker in let_in).items():
        by_topic.update(dict.fromkeys(topics, count))
    return WorkerCounts(
        {standing.value: standings[standing] for standing in Standing},
        sum(worker.reason in TOKEN_FAULTS for worker in online),
        sum(not worker.ready_topics for worker in let_in),
        dict(by_topic),
    )
