"""The two meshes that faults are played on. `strike` blocks until the fault is over."""

import os
import signal
import time
from contextlib import contextmanager

from capward.mesh import streams
from capward.mesh.settings import SERVICES
from tests.support.cluster import Cluster
from tests.support.mesh import Mesh, until

PATIENCE_SECONDS = 60


@contextmanager
def _paused(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


class Single:
    """`capward up`. Its supervisor is paused for as long as something is to stay dead."""

    faults = (
        *((kind, name) for kind in ("kill", "pause") for name in (*SERVICES, "redis", "nats")),
        ("kill", "everything"),
    )

    def __init__(self, directory, env, replicas):
        scale = [f"--scale={name}={replicas}" for name in SERVICES]
        self.mesh = Mesh(directory, *scale, env=env)
        self._count = 2 + replicas * len(SERVICES)

    def _pids(self):
        return {pid for pids in self.mesh.connection.pids.values() for pid in pids}

    def strike(self, fault, dice):
        everything = fault.target == "everything"
        pids = self._pids() if everything else {dice.choice(self.mesh.pids(fault.target))}
        if fault.kind == "pause":
            with _paused(pids):
                time.sleep(fault.seconds)
            return
        with _paused([self.mesh.process.pid]):
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            time.sleep(fault.seconds)
        until(lambda: len(self._pids() - pids) == self._count, PATIENCE_SECONDS)


class Clustered:
    """Three NATS nodes. One is struck only when all have caught up, so a majority remains."""

    faults = (
        *((kind, name) for kind in ("kill", "pause") for name in (*SERVICES, "redis", "follower")),
        *((kind, "leader") for kind in ("kill", "pause") for _ in range(2)),
        ("kill", "nats"),
        ("roll", "nats"),
    )

    def __init__(self, directory, env, replicas):
        self.mesh = Cluster(directory, scale=replicas, env=env)

    def _choose(self, target, dice):
        cluster = self.mesh
        if target in SERVICES:
            return [dice.choice(cluster.services[target])]
        if target == "redis":
            return cluster.redises
        cluster.wait_healthy()
        if target == "nats":
            return cluster.nodes
        leader = cluster.leader(dice.choice([streams.EVIDENCE, streams.RESULTS]))
        followers = [node for node in cluster.nodes if node is not leader]
        return [leader if target == "leader" else dice.choice(followers)]

    def strike(self, fault, dice):
        chosen = self._choose(fault.target, dice)
        if fault.kind == "pause":
            with _paused([each.pid for each in chosen]):
                time.sleep(fault.seconds)
        elif fault.kind == "roll":
            for node in dice.sample(chosen, len(chosen)):
                self.mesh.wait_healthy()
                node.restart()
        else:
            for each in chosen:
                each.kill()
            time.sleep(fault.seconds)
            for each in chosen:
                each.start()

    def keep_stream_states(self):
        """What each node holds at the end, beside its log."""
        for node in self.mesh.nodes:
            if answer := node.status("/jsz?accounts=true&streams=true&consumers=true"):
                node.log.with_suffix(".json").write_text(answer.text)
