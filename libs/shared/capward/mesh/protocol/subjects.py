"""Every NATS subject, defined once."""

import hashlib
from typing import Final

# CAP's own.
SUBMIT: Final = "sys.job.submit"
RESULT: Final = "sys.job.result"
PROGRESS: Final = "sys.job.progress"
CANCEL: Final = "sys.job.cancel"
ALERT: Final = "sys.alert"
HEARTBEAT: Final = "sys.heartbeat"
HANDSHAKE: Final = "sys.handshake"
CHALLENGE: Final = "sys.worker.handshake.challenge"
AUTHENTICATE: Final = "sys.worker.handshake.authenticate"

# Public, ours.
SUBMIT_REQUEST: Final = "capward.job.submit"
JOB_GET: Final = "capward.job.get"
JOB_WITHDRAW: Final = "capward.job.withdraw"  # a cancel that is answered
CHILD_SUBMIT: Final = "capward.worker.submit"
NODE_EVIDENCE: Final = "capward.node.evidence"
NODE_FETCH: Final = "capward.node.fetch"
NODE_REPORT: Final = "capward.node.report"
OUTCOME: Final = "capward.job.outcome"  # publishers also see it as sys.job.result
OUTCOMES: Final = "capward.job.outcomes"  # the same again, in bundles
VERIFIED_PROGRESS: Final = "capward.job.progress"  # publishers also see it as sys.job.progress
PUBLISHER_CANCEL: Final = "capward.job.cancel"  # where a publisher's sys.job.cancel arrives
SNAPSHOT: Final = "sys.workers.snapshot"
SNAPSHOT_REQUEST: Final = "sys.workers.snapshot.get"
CHANGED: Final = "sys.workers.changed"

FROM_WORKERS: Final = (
    *(HEARTBEAT, HANDSHAKE, RESULT, PROGRESS, CANCEL, CHILD_SUBMIT, CHALLENGE, AUTHENTICATE),
    *(NODE_EVIDENCE, NODE_FETCH, NODE_REPORT),
)
WORKER_INBOX: Final = "_INBOX_WORKER"
RECEIPT_HEADER: Final = "Capward-Receipt"  # on a result: the inbox to tell once it is dealt with

# Between services.
EVIDENCE: Final = "capward.mesh.evidence"
REGISTRY_WRITES: Final = "capward.mesh.writes"
MESH_INBOX: Final = "_INBOX_MESH"

_INBOXES: Final = ("_INBOX.", f"{MESH_INBOX}.", f"{WORKER_INBOX}.", "_R_.")


def command(service: str, name: str) -> str:
    """One subject per command, so that broker permissions can tell reads from writes."""
    return f"capward.mesh.{service}.{name}"


def event(name: str) -> str:
    return f"capward.mesh.event.{name}"


def inbox_prefix(service: str) -> str:
    return f"{MESH_INBOX}.{service}"


def worker_jobs(worker_id: str) -> str:
    return f"worker.{worker_id}.jobs"


def worker_control(worker_id: str) -> str:
    """Cancels and notices for one worker. Stock SDK workers do not listen here."""
    return f"worker.{worker_id}.control"


def worker_inbox(worker_id: str) -> str:
    """The inbox prefix of a worker's own broker identity. A digest, since ids may have dots."""
    return f"{WORKER_INBOX}.{hashlib.sha256(worker_id.encode()).hexdigest()[:32]}"


def is_worker_inbox(subject: str) -> bool:
    """Workers share the services' account, so they must not get an answer sent to a service."""
    return subject.startswith(("_INBOX.", f"{WORKER_INBOX}."))


def is_inbox(subject: str) -> bool:
    """Whether to reply there: a requester may name any subject, permitted to it or not."""
    return subject.startswith(_INBOXES)
