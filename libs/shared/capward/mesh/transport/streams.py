"""The JetStream streams, and how they are made.

Intake streams are `no_ack`: a stream that acknowledged would answer requests on its
subject, to any reply subject that the publisher cared to name.
"""

from typing import Any, Final

import msgspec

from capward.errors import UnavailableError
from capward.mesh.base.errors import SetupError
from capward.mesh.base.units import MIB
from capward.mesh.protocol import subjects
from capward.mesh.transport.bus import Bus

FORMAT_VERSION: Final = 1
_DESCRIPTION: Final = "capward format "
_NOT_FOUND: Final = 404
_NOT_CLUSTERED: Final = 10074
NANOSECONDS: Final = 1_000_000_000


class Stream(msgspec.Struct, frozen=True):
    name: str
    subjects: tuple[str, ...]
    owner: str  # the one service that creates and reads it
    max_bytes: int = -1


SUBMISSIONS: Final = Stream("CAPWARD_SUBMISSIONS", (subjects.SUBMIT,), "validator", 512 * MIB)
RESULTS: Final = Stream("CAPWARD_RESULTS", (subjects.RESULT,), "verifier", 256 * MIB)
CANCELS: Final = Stream(
    "CAPWARD_CANCELS", (subjects.CANCEL, subjects.PUBLISHER_CANCEL), "verifier", 64 * MIB
)
HANDSHAKES: Final = Stream("CAPWARD_HANDSHAKES", (subjects.HANDSHAKE,), "verifier", 64 * MIB)
EVIDENCE: Final = Stream("CAPWARD_EVIDENCE", (subjects.EVIDENCE,), "evidence")
WORK_QUEUES: Final = (SUBMISSIONS, RESULTS, CANCELS, HANDSHAKES)
STREAMS: Final = (*WORK_QUEUES, EVIDENCE)
# Exists only where Redis can fail over.
REGISTRY: Final = Stream("CAPWARD_REGISTRY", (subjects.REGISTRY_WRITES,), "registry", 256 * MIB)
_QUIET_NANOSECONDS: Final = (
    3 * NANOSECONDS // 2
)  # a stream's copies hear from each other every second


class StreamState(msgspec.Struct, frozen=True):
    messages: int
    bytes: int
    first_seq: int
    last_seq: int
    nodes: str = ""  # in a cluster: its leader, and the copies that the leader hears from


def checked(answer: dict[str, Any]) -> dict[str, Any]:
    if error := answer.get("error"):
        raise UnavailableError(f"JetStream: {error.get('description')}")
    return answer


async def state_of(bus: Bus, stream: Stream) -> StreamState:
    answer = checked(await bus.jetstream(f"$JS.API.STREAM.INFO.{stream.name}", repeat=True))
    cluster = answer.get("cluster", {})
    heard = sorted(
        copy["name"]
        for copy in cluster.get("replicas", ())
        if not copy.get("offline") and copy.get("active", 0) < _QUIET_NANOSECONDS
    )
    nodes = " ".join([cluster.get("leader", ""), *heard]) if cluster.get("name") else ""
    return msgspec.convert(answer["state"] | {"nodes": nodes}, StreamState)


async def ensure(bus: Bus, stream: Stream, replicas: int = 1) -> dict[str, Any]:
    """Create the stream if it is missing, and return its info. One that exists is left as is."""
    answer = await bus.jetstream(f"$JS.API.STREAM.INFO.{stream.name}")
    if answer.get("error", {}).get("code") == _NOT_FOUND:
        config = msgspec.json.encode(_config(stream) | {"num_replicas": replicas})
        answer = await bus.jetstream(f"$JS.API.STREAM.CREATE.{stream.name}", config)
        if answer.get("error", {}).get("err_code") == _NOT_CLUSTERED:
            raise SetupError(f"CAPWARD_STREAM_REPLICAS is {replicas}, and NATS is not a cluster")
    version = checked(answer)["config"].get("description", "").removeprefix(_DESCRIPTION)
    if version != str(FORMAT_VERSION):
        raise SetupError(
            f"stream {stream.name} has format {version!r}; this release reads {FORMAT_VERSION}"
        )
    if (copies := answer["config"].get("num_replicas", 1)) < replicas:
        raise SetupError(
            f"CAPWARD_STREAM_REPLICAS is {replicas}, and stream {stream.name} was made with "
            f"{copies}. Lower the setting, or raise the stream's replicas in NATS."
        )
    return answer


def _config(stream: Stream) -> dict[str, Any]:
    config = {
        "name": stream.name,
        "description": f"{_DESCRIPTION}{FORMAT_VERSION}",
        "subjects": stream.subjects,
        "storage": "file",
        "discard": "new",
        "max_bytes": stream.max_bytes,
    }
    if stream is EVIDENCE:
        return config | {"retention": "limits", "deny_delete": True}
    if stream is REGISTRY:
        return config | {
            "retention": "limits",
            "discard": "old",
            "deny_delete": True,
            "deny_purge": True,
        }
    return config | {"retention": "workqueue", "no_ack": True}
