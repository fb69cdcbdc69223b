"""What one run saw, as plain values. Times are seconds on the machine's wall clock."""

from pathlib import Path
from typing import Any

import msgspec

from capward.mesh.protocol.names import DEFAULT_TENANT


def job_name(tenant, job_id):
    """What a history calls a job, since tenants use the same ids."""
    return job_id if tenant == DEFAULT_TENANT else f"{job_id} of {tenant}"


class Submission(msgspec.Struct):
    way: str  # client, http or bus
    topic: str
    payload: Any
    began: float
    job: str = ""  # over HTTP it is known only from the answer
    acknowledged: float = 0
    refusal: str = ""


class Ending(msgspec.Struct):
    """A terminal state, as one witness has it."""

    job: str
    source: str  # announcement or client
    state: str
    at: float
    digest: str = ""  # of an announcement's bytes


class Delivery(msgspec.Struct):
    job: str
    topic: str
    worker: str
    nonce: str
    payload: Any
    at: float
    tenant: str = DEFAULT_TENANT
    beside: list[str] = []  # other tenants whose job with that id the worker was running


class Sighting(msgspec.Struct, array_like=True):
    """Something that a tenant's login has heard or read."""

    reader: str
    what: str
    job_id: str
    owner: str  # the tenant that it names


class Change(msgspec.Struct):
    """One request to the registry. An entry is made once, and perhaps removed after that."""

    action: str  # topic.put, topic.delete, credential.issue or credential.revoke
    name: str
    began: float
    acknowledged: float = 0
    refusal: str = ""


class Effect(msgspec.Struct):
    """The registry has announced a change."""

    action: str
    name: str
    at: float


class Harm(msgspec.Struct):
    """A stretch in which a worker was not healthy."""

    worker: str
    began: float
    ended: float
    cause: str


class Fault(msgspec.Struct):
    kind: str  # kill, pause, roll or fill
    target: str
    seconds: float = 0  # for which the target is kept down
    began: float = 0
    recovered: float = 0  # on a cluster: when NATS had elected its leaders
    ended: float = 0  # when the target was started or continued

    def __str__(self):
        return f"{self.kind} {self.target}" + (f" for {self.seconds:.1f} s" if self.seconds else "")


class History(msgspec.Struct):
    seed: int
    liveness_seconds: float
    authority_seconds: float
    allowed: dict[str, list[str]] = {}  # topics by worker; one without a credential is absent
    served: dict[str, list[str]] = {}  # tenants by worker; one that serves all is absent
    stock: list[str] = []  # the workers that are the SDK's Agents
    faults: list[Fault] = []
    submissions: list[Submission] = []
    endings: list[Ending] = []
    deliveries: list[Delivery] = []
    sightings: list[Sighting] = []
    changes: list[Change] = []
    effects: list[Effect] = []
    harms: list[Harm] = []
    stored_at: dict[str, float] = {}  # each record read from the stream, and its stream time
    checkpoints: list[str] = []
    troubles: list[str] = []  # what went wrong beside the properties
    # Read from the mesh at the end:
    states: dict[str, str] = {}  # by job
    topics: list[str] = []
    revoked: dict[str, bool] = {}  # by credential
    key: str = ""
    leaves: list[str] = []
    alert: str = ""

    def save(self, path: Path):
        path.write_bytes(msgspec.json.encode(self))

    @classmethod
    def load(cls, path: Path):
        return msgspec.json.decode(path.read_bytes(), type=cls)
