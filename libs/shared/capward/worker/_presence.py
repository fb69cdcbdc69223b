"""What a worker says about itself, and what the mesh says back."""

import os
import resource
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from capward import __version__
from capward.errors import Code
from capward.mesh.protocol import packets
from capward.mesh.protocol.workers import BUNDLES_LABEL, INSTANCE_LABEL, STATE_LABEL, Standing
from capward.wire import cap_pb2, mesh_pb2
from capward.wire.packet_pb2 import BusPacket
from capward.worker._handlers import log


class Profile(msgspec.Struct, frozen=True):
    id: str
    token: str
    pool: str
    region: str
    concurrency: int
    capabilities: tuple[str, ...]
    labels: Mapping[str, str]
    heartbeat_seconds: float

    def __repr__(self) -> str:
        return f"Profile({self.id!r}, ...)"


def _memory_percent() -> float:
    """This process's share of the machine's memory."""
    page, total = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError):
        return 100 * int(Path("/proc/self/statm").read_text().split()[1]) / total
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 100 * peak * (1 if sys.platform == "darwin" else 1024) / (page * total)


class Presence:
    def __init__(self, profile: Profile, topics: Iterable[str]) -> None:
        self.state = ""  # then draining, then stopped
        self.heard = False  # a notice has come, so the other end is a capward mesh
        self.wants_handshake = True
        self.drain_is_known = False  # to the mesh
        self.token = profile.token
        self.wants_session = False  # the mesh has forgotten the one that it had
        self.seal: Callable[[BusPacket], bytes] = lambda packet: packet.SerializeToString()
        self._profile = profile
        self._topics = sorted(topics)
        self._instance = secrets.token_hex(8)
        self._sampled = (time.monotonic(), time.process_time())
        self._told: object = None

    def envelope(self, trace_id: str = "") -> BusPacket:
        packet = packets.envelope(self._profile.id, trace_id or self._instance)
        packet.auth_token = self.token
        return packet

    def capabilities(self) -> cap_pb2.Handshake:
        return cap_pb2.Handshake(
            component_id=self._profile.id,
            role=cap_pb2.COMPONENT_ROLE_WORKER,
            supported_versions=[packets.PROTOCOL_VERSION],
            capabilities=dict.fromkeys(self._profile.capabilities, True),
            sdk_version=f"capward/{__version__}",
            ready_topics=self._topics,
        )

    def handshake(self) -> bytes:
        packet = self.envelope()
        packet.handshake.CopyFrom(self.capabilities())
        return self.seal(packet)

    def heartbeat(self, active_jobs: int) -> bytes:
        profile, packet = self._profile, self.envelope()
        (wall, cpu), self._sampled = self._sampled, (time.monotonic(), time.process_time())
        share = (
            (self._sampled[1] - cpu) / max(self._sampled[0] - wall, 1e-3) / (os.cpu_count() or 1)
        )
        own = {INSTANCE_LABEL: self._instance, BUNDLES_LABEL: "yes"}
        own |= {STATE_LABEL: self.state} if self.state else {}
        packet.heartbeat.CopyFrom(
            cap_pb2.Heartbeat(
                worker_id=profile.id,
                pool=profile.pool,
                region=profile.region,
                active_jobs=active_jobs,
                max_parallel_jobs=profile.concurrency,
                cpu_load=min(100, 100 * share),
                memory_load=_memory_percent(),
                capabilities=profile.capabilities,
                labels={**profile.labels, **own},
            )
        )
        return self.seal(packet)

    def heed(self, notice: mesh_pb2.Notice) -> None:
        """Log what has changed in how the mesh sees this process."""
        if notice.instance != self._instance:
            return
        self.heard = True
        codes = {problem.code for problem in notice.problems}
        # The handshake may only be slower than the heartbeat. If not, it is sent again.
        self.wants_handshake = Code.NOT_READY in codes
        self.wants_session = Code.TOKEN_INVALID in codes
        if self.state:
            self.drain_is_known = bool(codes)
            return
        problems = [f"{p.code}: {p.message}" for p in notice.problems if p.code != Code.NOT_READY]
        if (notice.standing, problems) == self._told or (codes and not problems):
            return
        self._told = (notice.standing, problems)
        if notice.standing in (Standing.REFUSED, Standing.BARRED):
            log.error("the mesh gives this worker no jobs: it is %s", notice.standing)
        else:
            log.info("the mesh accepts this worker as %s", notice.standing)
        for problem in problems:
            log.warning("%s", problem)
