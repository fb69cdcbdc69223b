"""The two meshes that faults are played on. `strike` blocks until the fault is over."""

import os
import signal
import time
from contextlib import contextmanager

from capward.mesh.runtime.settings import SERVICES
from capward.mesh.transport import streams
from tests.support.cluster import Cluster
from tests.support.mesh import Mesh, until

PATIENCE_SECONDS = 60
STREAM_STATES = "/jsz?accounts=true&streams=true&consumers=true"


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
        self.mesh = Mesh(directory, *scale, env=env, closed=True)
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

    NODES = ("leader", "follower", "nats")
    faults = (
        *((kind, name) for kind in ("kill", "pause") for name in (*SERVICES, "redis", "follower")),
        *((kind, "leader") for kind in ("kill", "pause") for _ in range(2)),
        ("kill", "nats"),
        ("roll", "nats"),
    )

    def __init__(self, directory, env, replicas):
        self.mesh = Cluster(directory, scale=replicas, env=env, render=())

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

    def has_leaders(self):
        """Whether NATS says that each stream, and each work queue's consumer, is led."""
        led = set()
        for node in self.mesh.nodes:
            answer = node.status(STREAM_STATES)
            for account in answer.json().get("account_details", []) if answer else []:
                for stream in account.get("stream_detail", []):
                    for each in (stream, *stream.get("consumer_detail", [])):
                        if each.get("cluster", {}).get("leader") == node.name:
                            led.add((stream["name"], each["name"]))
        queues = (streams.SUBMISSIONS, streams.RESULTS, streams.CANCELS, streams.HANDSHAKES)
        needed = {(each.name, each.name) for each in (*queues, streams.EVIDENCE)}
        return led >= needed | {(each.name, each.owner) for each in queues}

    def keep_stream_states(self):
        """What each node holds at the end, beside its log."""
        for node in self.mesh.nodes:
            if answer := node.status(STREAM_STATES):
                node.log.with_suffix(".json").write_text(answer.text)
