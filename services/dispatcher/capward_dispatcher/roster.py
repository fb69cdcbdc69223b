"""Who may get what, by this replica's own authority and its view of the fleet. No I/O.

Workers that are interchangeable form a crew. The script counts slots and picks a worker; it
learns from here which crew each worker is in, and which crews each lane may use.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Final

import msgspec

from capward.errors import Code, Refusal
from capward.mesh.api.dispatcher import Report
from capward.mesh.base.times import now_ms
from capward.mesh.connect.fleet import FleetView
from capward.mesh.edge.placement import Decision
from capward.mesh.policy import attestation, eligibility
from capward.mesh.policy.authority import Authority, Change
from capward.mesh.policy.eligibility import NOTHING, Eligibility, EligibilityCache
from capward.mesh.protocol.workers import BUNDLES_LABEL, INSTANCE_LABEL, Standing, WorkerSnapshot
from capward.mesh.runtime.verdicts import Verdicts
from capward_dispatcher.jobs import Job
from capward_dispatcher.ledger import Op, Plan

NEWS_ITEMS: Final = 1024  # workers told to the script in one run
EXPLAINED_WORKERS: Final = 200


class News(msgspec.Struct, frozen=True):
    """The argument of the script's `ops.worker`."""

    id: str
    seen: int
    revision: int
    state: str
    crew: str = ""
    slots: int = 1
    beat: int = 0
    hello: int = 0
    idle: bool = False
    idle_before: int = 0
    instance: str = ""  # the process, if it is known to be the only one


class Roster:
    def __init__(self, authority: Authority, fleet: FleetView, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._authority = authority
        self._fleet = fleet
        self._reaches = EligibilityCache(verdicts.barring)
        self._reach_of: dict[str, Eligibility] = {}
        self._sizes: Counter[str] = Counter()
        self._crews: dict[str, dict[str, Eligibility]] = {}  # by topic
        self._plans: dict[str, Plan] = {}
        self._untold: dict[str, None] = {}
        self._postponed: set[str] = set()

    @property
    def has_news(self) -> bool:
        return bool(self._untold)

    def on_authority(self, authority: Authority, changes: list[Change] | None) -> None:
        self._authority, self._plans = authority, {}
        self.update(self._reaches.affected(changes, self._fleet.workers))

    def update(self, ids: Iterable[str]) -> None:
        now = now_ms()
        for worker_id in ids:
            worker = self._fleet.workers.get(worker_id)
            reach = self._reaches.of(self._authority, worker, now) if worker else NOTHING
            if (old := self._reach_of.get(worker_id, NOTHING)).crew != reach.crew:
                self._reach_of[worker_id] = reach
                self._resize(old, -1)
                self._resize(reach, 1)
                if not reach.crew:
                    del self._reach_of[worker_id]
            self._untold[worker_id] = None

    def _resize(self, reach: Eligibility, by: int) -> None:
        if not reach.crew:
            return
        before = self._sizes[reach.crew]
        self._sizes[reach.crew] = after = before + by
        if before and after:
            return
        self._plans = {}
        for topic in reach.topics:
            if after:
                self._crews.setdefault(topic, {})[reach.crew] = reach
            else:
                del self._crews[topic][reach.crew]
        if not after:
            del self._sizes[reach.crew]

    def postpone(self, ids: Iterable[str]) -> None:
        """The script had newer word of these from another replica. `retell` tries again."""
        self._postponed.update(ids)

    def retell(self) -> None:
        self._untold |= dict.fromkeys(self._postponed)
        self._postponed.clear()

    def take_news(self, revision: int) -> list[Op]:
        ids = list(islice(self._untold, NEWS_ITEMS))
        for worker_id in ids:
            del self._untold[worker_id]
        return [("worker", self._news(worker_id, revision)) for worker_id in ids]

    def _news(self, worker_id: str, revision: int) -> News:
        worker, seen = self._fleet.workers.get(worker_id), self._fleet.captured_at_ms
        if self._is_revoked(worker_id):
            return News(worker_id, seen, revision, "revoked")
        if worker is None:
            return News(worker_id, seen, revision, "absent")
        refused = (
            attestation.rejudge(self._authority, worker, now_ms()).standing is Standing.REFUSED
        )
        if refused or not worker.liveness:
            return News(worker_id, seen, revision, "dead")
        return News(
            worker_id,
            seen,
            revision,
            "live",
            self._reach_of.get(worker_id, NOTHING).crew,
            worker.max_parallel_jobs,
            worker.last_heartbeat_ms,
            worker.last_handshake_ms,
            not worker.active_jobs,
            worker.idle_before_ms,
            "" if worker.duplicated else worker.labels.get(INSTANCE_LABEL, ""),
        )

    def _is_revoked(self, worker_id: str) -> bool:
        credential = self._authority.credential_for(worker_id)
        return credential is not None and bool(credential.revoked_at)

    def is_enrolled(self, worker_id: str) -> bool:
        """Whether its jobs have to be signed."""
        credential = self._authority.credential_for(worker_id)
        found = attestation.secrets_in_force(credential, now_ms()) if credential else ()
        return any(secret.proof_public_key for secret in found)

    def plan(self, lane: str) -> Plan:
        if (plan := self._plans.get(lane)) is None:
            if len(self._plans) > eligibility.KINDS_KEPT:
                self._plans = {}
            plan = self._plans[lane] = self._plan(*lane.split("\n"))
        return plan

    def _plan(self, name: str, *requires: str) -> Plan:
        authority = self._authority
        if refusal := authority.refusal_for(name):
            return Plan([], refusal=refusal)
        topic = authority.topics[name]
        limits, crews = authority.limits_of(topic), self._crews.get(name, {})
        return Plan(
            [crew for crew, reach in crews.items() if reach.offers.issuperset(requires)],
            max(1, int(limits.timeout_seconds * 1000)),
            max(0, limits.max_retries),
            bool(topic.output_schema_id) and authority.schema_mode(topic) != "off",
            placed=bool(topic.placement_policy),
        )

    def may_send(self, worker_id: str, lane: str) -> bool:
        if self._reach_of.get(worker_id, NOTHING).crew not in self.plan(lane).crews:
            return False
        placed = self._authority.policies_in_use
        return not (placed and self.misplaced(self._seen(worker_id), lane.partition("\n")[0]))

    def takes_bundles(self, worker_id: str) -> bool:
        return BUNDLES_LABEL in self._seen(worker_id).labels

    def _seen(self, worker_id: str) -> WorkerSnapshot:
        return self._fleet.workers.get(worker_id) or WorkerSnapshot(worker_id)

    def placement_of(self, worker_id: str, topic: str) -> Decision | None:
        """None if the topic names no policy."""
        return self._decision(self._seen(worker_id), topic)

    def _decision(self, worker: WorkerSnapshot, name: str) -> Decision | None:
        topic = self._authority.topics.get(name)
        if topic is None or not topic.placement_policy:
            return None
        return self._verdicts.on(self._authority, worker, topic.placement_policy, now_ms())

    def misplaced(self, worker: WorkerSnapshot, topic: str) -> list[Refusal]:
        """Why the topic's policy keeps its jobs from the worker."""
        enforced = self._authority.placement.mode == "enforce"
        if not enforced or (decision := self._decision(worker, topic)) is None:
            return []
        lab = " (lab-simulated)" if decision.profile == "lab-simulated" else ""
        where = f"policy {decision.policy}{lab}"
        return [Refusal(each.code, f"{where}: {each.message}") for each in decision.reasons]

    def distrust(self, report: Report) -> str:
        """Why a report that the verifier let through still counts for nothing, or ""."""
        if self._is_revoked(report.sender):
            return Code.WORKER_REVOKED
        worker = None if report.attested else self._fleet.workers.get(report.sender)
        return Code.IMPERSONATION if worker and worker.pinned else ""

    def why_waiting(self, job: Job) -> Refusal | None:
        if job.state != "PENDING":
            return None
        if job.retry_at:
            seconds = max(0, job.retry_at - now_ms()) / 1000
            return Refusal(
                Code.RETRY_DELAY, f"attempt {job.attempts + 1} is due in {seconds:.1f} s"
            )
        if (plan := self.plan(job.lane)).refusal:
            return plan.refusal
        if plan.crews:
            return Refusal(Code.WORKERS_BUSY, f"every worker for {job.topic} is busy")
        return Refusal(Code.NO_WORKERS, f"no worker can take {job.topic}. {self._hint(job)}")

    def _hint(self, job: Job) -> str:
        authority, now = self._authority, now_ms()
        topic = authority.topics[job.topic]
        pools = " or ".join(topic.all_pools)
        near = (worker for worker in self._fleet.workers.values() if worker.pool in topic.all_pools)
        reasons: Counter[str] = Counter()
        for worker in islice(near, EXPLAINED_WORKERS):
            reasons.update(eligibility.worker_obstacles(authority, worker, now))
            reasons.update(eligibility.topic_obstacles(authority, worker, topic, job.requires))
            reasons.update({each.code for each in self.misplaced(worker, topic.name)})
        if not reasons:
            return f"It runs as soon as one starts in pool {pools}."
        listed = ", ".join(f"{code} ({count})" for code, count in reasons.most_common())
        return f"Those in pool {pools} are passed over: {listed}."
