"""What has been heard from each worker, and the snapshots that follow from it. No I/O.

A track keeps packets together with what their tokens showed. Standing is worked out from
those and from authority, so a flag, a rotation or a revocation applies without a new packet.
Silence is measured on a clock that only markers advance.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final

import msgspec
from msgspec.structs import replace

from capward.errors import Code
from capward.mesh.api.projector import WorkerPreview
from capward.mesh.api.verifier import Handshake, Heartbeat
from capward.mesh.base.units import MIB
from capward.mesh.policy import attestation, eligibility
from capward.mesh.policy.attestation import Proof
from capward.mesh.policy.authority import Authority, Change
from capward.mesh.policy.eligibility import Barring, EligibilityCache
from capward.mesh.policy.records import Flags
from capward.mesh.protocol.workers import (
    INSTANCE_LABEL,
    STATE_LABEL,
    STOPPED,
    Standing,
    WorkerSnapshot,
)
from capward_projector.settings import Settings
from capward_projector.twins import Twins

MARKER_CAP_SECONDS: Final = 1.0  # a longer gap between markers was an outage
REFUSED_KEPT: Final = 1000  # ids that are tracked only to show that they are shut out
STRANGER_BYTES: Final = 16 * MIB  # of packets without a valid token, all workers together
NEVER: Final = float("-inf")


class Track(msgspec.Struct):
    beat: Heartbeat | None = None
    hello: Handshake | None = None
    heard: float = NEVER  # on the marker clock, like the other times here
    touched: float = NEVER  # by any packet
    pin: Proof = Proof()  # of the last packet with a valid envelope token
    pin_heard: float = NEVER
    idle_before_ms: int = 0
    rival: Heartbeat | None = None  # the last heartbeat in its name that changed nothing
    rival_heard: float = NEVER
    twins: Twins = msgspec.field(default_factory=Twins)
    twins_heard: float = NEVER
    weight: int = 0  # the bytes of its largest packet without a valid token
    heartbeats: int = 0
    bare_reports: int = 0
    reports_attested: bool | None = None  # whether the latest had its token
    view: WorkerSnapshot | None = None


class Table:
    def __init__(
        self, settings: Settings, authority: Authority, refusals: Counter[str], barring: Barring
    ) -> None:
        self.tracks: dict[str, Track] = {}
        self.clock = 0.0
        self.urgent = False  # something that dispatch depends on has changed
        self.changed: set[str] = set()  # since the last `take_changes`
        self.moves: list[WorkerSnapshot] = []  # changes of standing, for the evidence
        self.notable: set[str] = set()  # workers whose notice may have changed
        self._settings = settings
        self._authority = authority
        self._refusals = refusals
        self._barring = barring
        self._reaches = EligibilityCache(barring)
        self._stale: set[str] = set()
        self._heard_again: dict[str, None] = {}  # with nothing new but telemetry; oldest first
        self._strangers: set[str] = set()  # tracked without ever having shown a valid token
        self._stranger_bytes = 0

    def on_authority(self, authority: Authority, changes: list[Change] | None) -> None:
        self._authority = authority
        self.touch(self._reaches.affected(changes, self.tracks))

    def touch(self, ids: Iterable[str]) -> None:
        for worker_id in ids:
            self._stale.add(worker_id)
            self.notable.add(worker_id)
            self.urgent = True

    def _recent(self, heard: float) -> bool:
        return self.clock - heard <= self._settings.liveness_seconds

    def _pinned(self, worker_id: str, track: Track, at_ms: int) -> bool:
        return self._recent(track.pin_heard) and attestation.proves(
            self._authority.credential_for(worker_id), track.pin, at_ms
        )

    def _refuses(self, packet: Heartbeat | Handshake) -> str:
        found = attestation.judge(self._authority, packet.worker_id, packet.proof, packet.at_ms)
        return found.reason if found.standing is Standing.REFUSED else ""

    def _track_for(self, packet: Heartbeat | Handshake) -> Track | None:
        worker_id, track = packet.worker_id, self.tracks.get(packet.worker_id)
        if packet.proof.credential:
            self._strangers.discard(worker_id)
        elif track is None:
            limit = self._settings.max_workers
            if len(self._strangers) >= (
                min(limit, REFUSED_KEPT) if self._refuses(packet) else limit
            ):
                self._refusals[Code.TOO_MANY_WORKERS] += 1
                return None
        if not packet.proof.credential:
            growth = max(0, len(msgspec.json.encode(packet)) - (track.weight if track else 0))
            if growth and self._stranger_bytes + growth > STRANGER_BYTES:
                self._refusals[Code.TOO_MANY_WORKERS] += 1
                return None
            if track is None:
                self._strangers.add(worker_id)
            track = self.tracks.setdefault(worker_id, track or Track())
            track.weight += growth
            self._stranger_bytes += growth
        elif track is None:
            track = self.tracks[worker_id] = Track()
        track.touched = self.clock
        return track

    def _counts(
        self, track: Track, packet: Heartbeat | Handshake, held: Heartbeat | Handshake | None
    ) -> bool:
        """Whether the packet may take the place of the one that is held."""
        if packet.proof.credential:
            if packet.proof.enveloped or self._recent(track.pin_heard):
                track.pin, track.pin_heard = packet.proof, self.clock
            return True
        if self._refuses(packet):
            return held is None or bool(self._refuses(held))
        if self._pinned(packet.worker_id, track, packet.at_ms):
            self._refusals[Code.IMPERSONATION] += 1
            return False
        return True

    def hear(self, beat: Heartbeat) -> None:
        if (track := self._track_for(beat)) is None:
            return
        last = track.beat
        if not self._counts(track, beat, last):
            track.rival, was_there = beat, self._recent(track.rival_heard)
            track.rival_heard = self.clock
            if not was_there:
                self.moves.append(self._rival_view(beat))
                self.touch([beat.worker_id])
            return
        if last is None or not self._recent(track.heard) or _claims(last) != _claims(beat):
            self.touch([beat.worker_id])
        if track.twins.suggests_two(beat.labels.get(INSTANCE_LABEL, ""), beat.at_ms):
            track.twins_heard = self.clock
        both_idle = last is not None and not last.active_jobs and not beat.active_jobs
        track.idle_before_ms = last.at_ms if last and both_idle else 0
        track.beat, track.heard = beat, self.clock
        track.heartbeats += 1
        if beat.labels.get(STATE_LABEL) == STOPPED:
            track.heard = NEVER
        self._heard_again[beat.worker_id] = None

    def greet(self, hello: Handshake) -> bool:
        """Whether it is the worker's handshake from now on. Repeats are harmless."""
        if (track := self._track_for(hello)) is None:
            return False
        held = track.hello
        outranks = held is not None and hello.proof.credential and not held.proof.credential
        if held is not None and held.at_ms > hello.at_ms and not outranks:
            return False
        if not self._counts(track, hello, held):
            return False
        if hello != held:
            track.twins.greeted(self._recent(track.heard))
        track.hello = hello
        self.touch([hello.worker_id])
        return True

    def note_reports(self, worker_id: str, attested: bool, count: int) -> None:
        if track := self.tracks.get(worker_id):
            track.reports_attested = attested
            track.bare_reports += 0 if attested else count

    def preview(self, flags: Flags, now_ms: int) -> Iterator[WorkerPreview]:
        """Each worker as it stands, and as it would with these flags."""
        then = copy.copy(self)
        then._authority, then._reaches = copy.copy(self._authority), EligibilityCache(self._barring)
        then._authority.flags = flags
        for track in self.tracks.values():
            if track.beat and track.view:
                proven = track.view.pinned or track.reports_attested
                inner_only = bool(track.beat.proof.credential) and not track.beat.proof.enveloped
                yield WorkerPreview(
                    track.view,
                    then._view(track, track.beat, now_ms),
                    track.heartbeats,
                    track.bare_reports,
                    inner_only and not proven,
                    track.hello is not None,
                )

    def restore(self, beat: Heartbeat, live: bool) -> None:
        """Take up a worker that was stored. One that was live gets a whole period to speak."""
        known = self.tracks.get(beat.worker_id)
        if known is None or known.beat is None:
            self.hear(beat)
            if not live and (track := self.tracks.get(beat.worker_id)):
                track.heard = track.pin_heard = NEVER

    def advance(self, seconds: float) -> list[str]:
        """A marker has come through. Return the workers that are forgotten."""
        self.clock += min(seconds, MARKER_CAP_SECONDS)
        silent_since = self.clock - self._settings.liveness_seconds
        forget_since = min(silent_since, self.clock - self._settings.forget_seconds)
        quiet = [(name, t) for name, t in self.tracks.items() if t.heard < silent_since]
        self.touch(name for name, track in quiet if track.view and track.view.liveness)
        forgotten = [name for name, track in quiet if track.touched < forget_since]
        for worker_id in forgotten:
            self._stranger_bytes -= self.tracks.pop(worker_id).weight
            self._strangers.discard(worker_id)
        self.touch(forgotten)
        return forgotten

    def refresh(self, now_ms: int, telemetry: int | None = None) -> None:
        """Bring snapshots up to date; of those with only new telemetry, at most so many."""
        self._stale.update(islice(self._heard_again, telemetry))
        for worker_id in self._stale:
            self._heard_again.pop(worker_id, None)
            track = self.tracks.get(worker_id)
            if track is None:
                self.changed.add(worker_id)
            elif track.beat:
                old, new = track.view, self._view(track, track.beat, now_ms)
                track.view = new
                if old is None or _standing(old) != _standing(new):
                    self.moves.append(new)
                    self.notable.add(worker_id)
                if old != new and (is_member(old) or is_member(new)):
                    self.changed.add(worker_id)
        self._stale.clear()

    def take_changes(self) -> tuple[set[str], list[WorkerSnapshot]]:
        taken = self.changed, self.moves
        self.changed, self.moves, self.urgent = set(), [], False
        return taken

    def member(self, worker_id: str) -> WorkerSnapshot | None:
        track = self.tracks.get(worker_id)
        return track.view if track and is_member(track.view) else None

    def members(self) -> Iterator[WorkerSnapshot]:
        return (t.view for t in self.tracks.values() if t.view and is_member(t.view))

    def refused(self) -> Iterator[WorkerSnapshot]:
        for track in self.tracks.values():
            if track.view and not is_member(track.view):
                yield track.view
            elif track.rival and self._recent(track.rival_heard):
                yield self._rival_view(track.rival)

    def claimants(self, worker_id: str) -> Iterator[WorkerSnapshot]:
        """Whoever uses the id now."""
        if track := self.tracks.get(worker_id):
            if track.view and track.view.liveness:
                yield track.view
            if track.rival and self._recent(track.rival_heard):
                yield self._rival_view(track.rival)

    def _rival_view(self, beat: Heartbeat) -> WorkerSnapshot:
        reason = self._refuses(beat) or Code.IMPERSONATION
        return replace(_telemetry(beat), liveness=True, standing=Standing.REFUSED, reason=reason)

    def _view(self, track: Track, beat: Heartbeat, now_ms: int) -> WorkerSnapshot:
        authority, worker = self._authority, _telemetry(beat)
        pinned = self._pinned(beat.worker_id, track, now_ms)
        hello = track.hello
        if hello and (self._refuses(hello) or (pinned and not hello.proof.credential)):
            hello = None
        judgement = attestation.rejudge(authority, worker, now_ms)
        worker = replace(
            worker,
            liveness=self._recent(track.heard),
            ready_topics=hello.ready_topics if hello else (),
            capabilities=_capabilities(beat, hello),
            last_handshake_ms=hello.at_ms if hello else 0,
            standing=judgement.standing,
            reason=judgement.reason,
            idle_before_ms=track.idle_before_ms,
            pinned=pinned,
            duplicated=self._recent(track.twins_heard),
        )
        topics = self._reaches.of(authority, worker, now_ms).topics
        return replace(worker, ready=eligibility.is_ready(authority, worker), topics=topics)


def is_member(worker: WorkerSnapshot | None) -> bool:
    """Refused workers are no part of the fleet."""
    return worker is not None and worker.standing != Standing.REFUSED


def _claims(beat: Heartbeat) -> tuple[object, ...]:
    return beat.proof, beat.pool, beat.max_parallel_jobs, beat.capabilities, beat.labels


def _standing(worker: WorkerSnapshot) -> tuple[object, ...]:
    return worker.standing, worker.reason, worker.liveness, worker.duplicated


def _capabilities(beat: Heartbeat, hello: Handshake | None) -> dict[str, bool]:
    found: dict[str, bool] = {}
    declared = hello.capabilities.items() if hello else ()
    for written, offered in (*declared, *((each, True) for each in beat.capabilities)):
        if name := written.strip().lower():
            found[name] = offered or found.get(name, False)
    return found


def _telemetry(beat: Heartbeat) -> WorkerSnapshot:
    return WorkerSnapshot(
        beat.worker_id,
        beat.pool,
        beat.region,
        active_jobs=beat.active_jobs,
        max_parallel_jobs=beat.max_parallel_jobs,
        cpu_load=beat.cpu_load,
        memory_load=beat.memory_load,
        last_heartbeat_ms=beat.at_ms,
        type=beat.type,
        gpu_utilization=beat.gpu_utilization,
        labels=beat.labels,
        credential=beat.proof.credential,
        token_offered=beat.proof.offered,
    )
