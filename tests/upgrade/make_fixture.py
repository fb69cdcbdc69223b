"""Write `format1/`: a mesh folder and a backup as commit 716c496 left them.

    python tests/upgrade/make_fixture.py [--checkout DIR]

The released code comes from `git archive`, or from a checkout of that commit. This script imports
nothing of capward, so that it keeps working while capward changes. It takes the `nats-server` on
the PATH; the committed files were written by NATS 2.9 and Redis 7.0.

Every password, key and token in the files is a throwaway: it was made for this mesh, which ran
for a minute on loopback. Redis stores expiries as absolute times, so ended jobs are kept for
ten years, the most that the release allows. `facts.json` says when to run this again.
"""

import argparse
import asyncio
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import nats
from cap.pb.cordum.agent.v1.buspacket_pb2 import BusPacket
from redis import Redis

COMMIT = "716c496"
TARGET = Path(__file__).with_name("format1")
CAPWARD = (sys.executable, "-P", "-c", "from capward_cli.main import main; main()")
RETENTION = timedelta(days=3650)
SHORT_DEADLINE_SECONDS = 20  # passes after the mesh has stopped, and before this script ends
FAILURES_BEFORE_STOP = 5  # the delay after the fifth is 8 s, which outlasts the mesh
POOL = "fleet"
TOPICS = {
    "job.scan": {"input_schema_id": "docs/Page"},
    "job.print": {},
    "job.long": {},
    "job.flaky": {"max_retries": 9},
    "job.unread": {},
    "job.old": {"status": "deprecated"},
}
# What a later release must still say. It may add fields.
REGISTRY_VIEWS = (
    "/export",
    "/schemas/docs/Page",
    "/trust",
    "/keys",
    "/workers/credentials",
    "/schema-versions/docs/Page",
    "/packs/mail",
    "/drains",
    "/placement/policies",
    "/nodes/node-1",
)
POD_EVENT = {
    "event": "operation_started",
    "operation_id": "op",
    "run_id": "run",
    "sequence": 0,
    "namespace": "jobs",
}


async def until(predicate):
    async with asyncio.timeout(60):
        while not (value := predicate()):
            await asyncio.sleep(0.05)
    return value


def packet(sender, trace_id, **fields):
    made = BusPacket(sender_id=sender, trace_id=trace_id, protocol_version=1, **fields)
    made.created_at.GetCurrentTime()
    return made.SerializeToString()


class Worker:
    """Speaks raw CAP, and answers a job only when it is told to."""

    def __init__(self, worker_id, token, logins):
        self.id, self.token, self.logins = worker_id, token, logins
        self.jobs = asyncio.Queue()
        self.active = 0

    async def start(self):
        self.bus = await nats.connect(self.logins["nats"]["worker"], allow_reconnect=False)
        await self.bus.subscribe(f"worker.{self.id}.jobs", cb=self.jobs.put)
        self.beating = asyncio.create_task(self._beat())
        return self

    async def stop(self):
        self.beating.cancel()
        await self.bus.close()

    async def _beat(self):
        while True:
            said = {"worker_id": self.id, "pool": POOL, "max_parallel_jobs": 4}
            await self.send("sys.heartbeat", "beat", heartbeat=said | {"active_jobs": self.active})
            await asyncio.sleep(0.5)

    async def send(self, subject, trace_id, **fields):
        await self.bus.publish(subject, packet(self.id, trace_id, auth_token=self.token, **fields))

    async def take(self):
        message = await asyncio.wait_for(self.jobs.get(), 60)
        self.active += 1
        return BusPacket.FromString(message.data)

    async def work(self, status, output=None, **fields):
        job = await self.take()
        job_id = job.job_request.job_id
        if output:
            with Redis.from_url(self.logins["redis"]["worker"]) as redis:
                redis.set(f"res:{job_id}", json.dumps(output))
            fields["result_ptr"] = f"redis://res:{job_id}"
        result = {"job_id": job_id, "worker_id": self.id, "status": f"JOB_STATUS_{status}"}
        await self.send("sys.job.result", job.trace_id, job_result=result | fields)
        self.active -= 1


class ReleasedMesh:
    def __init__(self, checkout, folder):
        self.checkout, self.folder = checkout, folder
        sources = [*checkout.glob("libs/*"), *checkout.glob("services/*")]
        self.environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.pathsep.join(map(str, sources)),
            "PYTHONDONTWRITEBYTECODE": "1",
            "CAPWARD_DIR": str(folder),
            "CAPWARD_LIVENESS_SECONDS": "4",
            "CAPWARD_RETENTION_SECONDS": str(RETENTION.total_seconds()),
        }
        self.facts = {"jobs": {}, "tokens": {}, "keys": {}}

    @contextmanager
    def running(self):
        up = subprocess.Popen([*CAPWARD, "up", "--port", "0", "--tied"], env=self.environment)
        try:
            asyncio.run(until((self.folder / "connection.json").exists))
            self.logins = json.loads((self.folder / "connection.json").read_text())
            with httpx.Client(
                base_url=f"{self.logins['api_url']}/api/v1",
                headers={"X-API-Key": self.logins["api_key"]},
                timeout=30,
                trust_env=False,
            ) as self.http:
                yield
        finally:
            up.terminate()
            up.wait(60)

    def cli(self, *arguments):
        command = [*CAPWARD, *map(str, arguments), "--json"]
        return json.loads(subprocess.check_output(command, env=self.environment))

    def get(self, path, **params):
        return self.http.get(path, params=params).raise_for_status()

    def post(self, path, body=None):
        response = self.http.post(path, json=body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def submit(self, name, topic, **options):
        body = {"topic": topic, "payload": {"page": name}} | options
        self.facts["jobs"][name] = self.http.post("/jobs", json=body).json()["job_id"]

    def job(self, name):
        return self.get(f"/jobs/{self.facts['jobs'][name]}").json()

    async def reaches(self, name, state):
        await until(lambda: self.job(name)["state"] == state)

    async def worker(self, worker_id):
        return await Worker(worker_id, self.facts["tokens"][worker_id], self.logins).start()

    def fill_registry(self):
        self.post("/schemas", {"id": "docs/Page", "schema": {"type": "object"}})
        self.post("/schemas", {"id": "docs/Page", "schema": {"required": ["page"]}})
        for name, fields in TOPICS.items():
            self.post("/topics", {"name": name, "pool": POOL} | fields)
        flags = {"schema_enforcement": "enforce", "worker_attestation": "enforce"}
        self.post("/config", {"boundary_hardening": flags})
        for worker_id, topics in {
            "office": ["job.scan", "job.print"],
            "revoked": ["job.scan"],
            "runner": ["job.long"],
            "other": ["job.flaky", "job.unread"],
        }.items():
            body = {"worker_id": worker_id, "allowed_pools": [POOL], "allowed_topics": topics}
            self.facts["tokens"][worker_id] = self.post("/workers/credentials", body)["token"]
        self.http.delete("/workers/credentials/revoked").raise_for_status()
        self.http.put("/drains/resting", json={}).raise_for_status()
        for name in ("viewer", "revoked"):
            self.facts["keys"][name] = self.post("/keys", {"name": name, "role": "viewer"})["key"]
        self.http.delete("/keys/revoked").raise_for_status()
        self.facts["pack"] = self.cli("pack", "install", self.checkout / "examples/packs/mail")
        policy = {"name": "eu", "accepted_sources": ["mock"], "node": ["node.region == 'eu'"]}
        self.post("/placement/policies", policy | {"max_age_seconds": 60})
        declared = {"version": 1, "host": "node-1", "serial": 4, "resources": []}
        self.http.put("/nodes/node-1", json=declared).raise_for_status()

    async def end_jobs(self):
        self.submit("denied", "job.scan", payload={"no": "page"})
        self.submit("cancelled", "job.print")
        self.post(f"/jobs/{self.facts['jobs']['cancelled']}/cancel", {"reason": "not needed"})
        office = await self.worker("office")
        self.submit("succeeded", "job.scan", idempotency_key="ended", labels={"team": "docs"})
        await office.work("SUCCEEDED", {"words": 7, "text": "naïve"})
        self.submit("failed", "job.print")
        await office.work("FAILED", error_code="out_of_paper", error_message="tray 2 is empty")
        await self.reaches("succeeded", "SUCCEEDED")
        await self.reaches("failed", "FAILED")
        await office.stop()
        await until(lambda: not self.get("/workers/office").json()["online"])

    async def leave_jobs(self):
        """Each waiting job's name gives its priority and its place among those of that priority."""
        self.submit("batch-1", "job.scan", priority="batch")
        self.submit("plain-1", "job.print", idempotency_key="waiting")
        self.submit("needs-gpu", "job.scan", priority="critical", requires=["gpu"])
        self.submit("plain-2", "job.scan", deadline_ms=int(RETENTION.total_seconds() * 1000))
        self.submit("critical-1", "job.print", priority="critical")
        self.submit("batch-2", "job.print", priority="batch")
        self.submit("critical-2", "job.scan", priority="critical")
        self.submit("plain-3", "job.print", priority="interactive")
        self.submit("to-cancel", "job.old")

        runner, other = await self.worker("runner"), await self.worker("other")
        self.facts["attempts"] = {}
        for name in ("running", "dispatched"):
            self.submit(name, "job.long")
            self.facts["attempts"][name] = (await runner.take()).trace_id
        progress = {"job_id": self.facts["jobs"]["running"], "percent": 40}
        trace_id = self.facts["attempts"]["running"]
        await runner.send("sys.job.progress", trace_id, job_progress=progress)
        await self.reaches("running", "RUNNING")

        self.submit("retrying", "job.flaky")
        for _ in range(FAILURES_BEFORE_STOP - 1):
            await other.work("FAILED_RETRYABLE")
        self.facts["views"] = {path: self.get(path).json() for path in REGISTRY_VIEWS}
        await until(lambda: other.jobs.qsize())
        await asyncio.to_thread(self.cli, "backup", TARGET / "backup.zip")
        await other.work("FAILED_RETRYABLE")
        await self.reaches("retrying", "PENDING")
        self.submit("overdue", "job.old", deadline_ms=SHORT_DEADLINE_SECONDS * 1000)
        self.facts["job_views"] = {name: self.job(name) for name in self.facts["jobs"]}
        self.facts["dead_letters"] = self.get("/dlq").json()
        self.facts["checkpoint"] = self.get("/evidence/checkpoint").text
        await runner.stop()
        await other.stop()

    async def leave_submission_in_stream(self):
        """The validator and the dispatcher are halted, as by a crash, until `up` kills them."""
        for service in ("validator", "dispatcher"):
            os.kill(self.logins["pids"][service][0], signal.SIGSTOP)
        self.facts["jobs"]["unread"] = "unread"
        with Redis.from_url(self.logins["redis"]["publisher"]) as redis:
            redis.set("ctx:unread", json.dumps({"page": "unread"}))
        request = {"job_id": "unread", "topic": "job.unread", "context_ptr": "redis://ctx:unread"}
        async with await nats.connect(self.logins["nats"]["publisher"]) as bus:
            await bus.publish("sys.job.submit", packet("publisher", "trace", job_request=request))
            await bus.flush()

    async def fill(self):
        self.fill_registry()
        await self.end_jobs()
        self.facts["pod_event"] = POD_EVENT
        self.facts["pod_receipt"] = self.post("/evidence/events", {"event": POD_EVENT})
        self.facts["node_key"] = self.get("/node-key").text
        self.facts["evidence_key"] = self.get("/evidence/key").text
        self.facts["archived_checkpoint"] = self.get("/evidence/checkpoint").text
        self.post("/evidence/archive")
        await self.leave_jobs()
        await self.leave_submission_in_stream()


def pack_folder(folder, target):
    """Leave out the logs, and the name of whoever ran this."""

    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(target, "w:xz") as archive:
        for path in sorted(folder.iterdir()):
            if path.name != "logs":
                archive.add(path, path.name, filter=anonymous)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkout", type=Path, help=f"a checkout of {COMMIT}")
    checkout = parser.parse_args().checkout
    TARGET.mkdir(exist_ok=True)
    (TARGET / "backup.zip").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        if not checkout:
            checkout = home / "released"
            source = subprocess.check_output(["git", "archive", COMMIT], cwd=TARGET.parents[2])
            with tarfile.open(fileobj=io.BytesIO(source)) as archive:
                archive.extractall(checkout, filter="data")
        mesh = ReleasedMesh(checkout.resolve(), home / "mesh")
        mesh.facts["usable_until"] = (datetime.now(UTC) + RETENTION).date().isoformat()
        with mesh.running():
            asyncio.run(mesh.fill())
        pack_folder(mesh.folder, TARGET / "mesh.tar.xz")
    (TARGET / "facts.json").write_text(json.dumps(mesh.facts, indent=1) + "\n")
    time.sleep(SHORT_DEADLINE_SECONDS)


if __name__ == "__main__":
    main()
