"""The NATS server's configuration: three accounts, and an allow-list for every user.

Worker packets carry tokens, so they stay in the mesh account. Publishers and dashboards
have an account each and get only what it imports. A reply crosses back into the account
that asked, so a reply subject named there reaches no subject that the mesh keeps to itself.
It can name an imported one, which the server cannot prevent. So dashboards import nothing that
writes, and no answer may pass for a submission, a cancel, a query or an outcome.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Final

from capward.mesh.api import dispatcher, evidence, projector, registry, validator, verifier
from capward.mesh.api.commands import Command
from capward.mesh.base.units import MIB
from capward.mesh.edge import nodes, placement
from capward.mesh.protocol import subjects
from capward.mesh.protocol.limits import PACKET_BYTES
from capward.mesh.runtime.settings import SERVICES
from capward.mesh.transport import streams
from capward_cli.local.folder import SYSTEM_USER, State

DASHBOARDS: Final = "DASHBOARDS"
MESH: Final = "MESH"
PUBLIC: Final = "PUBLIC"
SYSTEM: Final = "SYSTEM"
CALLOUT_SECONDS: Final = 5
# Left out, the limit follows the free disk space at start, and streams may fail to load.
FILE_STORE_BYTES: Final = 1024 * 1024 * MIB
REPLY_WINDOW: Final = "30s"  # how long the server keeps the way back to a public requester

_DISCOVERY: Final = "$SRV.>"
_INBOXES: Final = "_INBOX.>"
_WORKERS: Final = "worker.>"

# The gateway sends every command that is not listed here, and only those.
_SENDERS: Final[Mapping[type, tuple[str, ...]]] = {
    registry.ReadRevision: SERVICES,
    registry.ReadAuthority: SERVICES,
    registry.ReadSchemaBundle: ("gateway", "validator"),
    validator.SubmitJobs: ("gateway", "dispatcher", "verifier"),
    dispatcher.AdmitJobs: ("validator",),
    dispatcher.ApplyReports: ("verifier",),
    projector.StoreHandshakes: ("verifier",),
    registry.ReadSigningKey: ("verifier", "dispatcher"),
    verifier.PrimeToken: ("registry",),
    validator.ValidateOutputs: ("dispatcher",),
    projector.ListWorkers: ("gateway", "dispatcher"),
    projector.PreviewWorkers: ("registry",),
    evidence.TallyFaults: ("registry",),
    nodes.ReadDeclaration: ("gateway", "verifier"),
    nodes.NoteNodeReport: ("verifier",),
    placement.CompilePolicy: ("registry",),
    placement.StoreEvidence: ("verifier",),
    placement.FilterNodes: ("gateway", "dispatcher", "projector"),
}
# Who announces each event, and who hears it.
_EVENTS: Final[Mapping[type, tuple[str, tuple[str, ...]]]] = {
    registry.AuthorityAnnounced: ("registry", SERVICES),
    verifier.MarkerSent: ("projector", ("verifier",)),
    verifier.WorkersSeen: ("verifier", ("projector",)),
    projector.HandshakesStored: ("projector", ("projector",)),
    placement.NodeReported: ("evaluator", ("dispatcher", "projector")),
}
_PUBLISHES: Final[Mapping[str, tuple[str, ...]]] = {
    "registry": (
        subjects.REGISTRY_WRITES,
        *(f"$JS.API.STREAM.{v}.{streams.REGISTRY.name}" for v in ("INFO", "CREATE", "MSG.GET")),
    ),
    "projector": (
        subjects.SNAPSHOT,
        subjects.CHANGED,
        subjects.ALERT,
        _WORKERS,
        *(f"$JS.API.STREAM.INFO.{s.name}" for s in streams.WORK_QUEUES),
    ),
    "dispatcher": (
        _WORKERS,
        subjects.OUTCOME,
        subjects.OUTCOMES,
        subjects.VERIFIED_PROGRESS,
        subjects.SNAPSHOT_REQUEST,
        f"$JS.API.STREAM.INFO.{streams.RESULTS.name}",
    ),
    "evidence": (subjects.ALERT, f"$JS.API.STREAM.PURGE.{streams.EVIDENCE.name}"),
    "validator": (f"$JS.API.STREAM.INFO.{streams.EVIDENCE.name}",),
    "gateway": (_DISCOVERY, subjects.SNAPSHOT_REQUEST),
    "verifier": (_INBOXES, f"{subjects.WORKER_INBOX}.>"),
}
_SUBSCRIBES: Final[Mapping[str, tuple[str, ...]]] = {
    "verifier": (
        subjects.HEARTBEAT,
        subjects.PROGRESS,
        subjects.CHILD_SUBMIT,
        subjects.NODE_EVIDENCE,
        subjects.NODE_FETCH,
        subjects.NODE_REPORT,
        subjects.CHALLENGE,
        subjects.AUTHENTICATE,
    ),
    "validator": (subjects.SUBMIT_REQUEST,),
    "projector": (subjects.SNAPSHOT_REQUEST,),
    "gateway": (subjects.SNAPSHOT, subjects.CHANGED, subjects.OUTCOME, subjects.ALERT),
    "dispatcher": (subjects.JOB_GET, subjects.JOB_WITHDRAW, subjects.SNAPSHOT, subjects.CHANGED),
}

# Stock Agents also subscribe to their topics. No service has an inbox under _INBOX.
_WORKER_SUBSCRIBES: Final = (_WORKERS, "job.>", _INBOXES)
_PUBLIC_READS: Final = (subjects.JOB_GET, subjects.SNAPSHOT_REQUEST)
_PUBLIC_SUBSCRIBES: Final = (
    _INBOXES,
    subjects.RESULT,
    subjects.PROGRESS,
    subjects.OUTCOME,
    subjects.OUTCOMES,
    subjects.VERIFIED_PROGRESS,
    subjects.SNAPSHOT,
    subjects.CHANGED,
    subjects.ALERT,
)

# The server refuses a second import of one subject, so each of two subjects that keep their
# own name as well is imported through a pattern that matches nothing else.
_PATTERNS: Final = [
    subject.replace(".job.", ".*.") for subject in (subjects.OUTCOME, subjects.VERIFIED_PROGRESS)
]
# A mesh subject, and its name in the public account.
_EXPORTED_STREAMS: Final = {
    subjects.OUTCOME: subjects.RESULT,
    subjects.OUTCOMES: subjects.OUTCOMES,
    **{pattern: pattern for pattern in _PATTERNS},
    subjects.VERIFIED_PROGRESS: subjects.PROGRESS,
    subjects.SNAPSHOT: subjects.SNAPSHOT,
    subjects.CHANGED: subjects.CHANGED,
    subjects.ALERT: subjects.ALERT,
}
_EXPORTED_SERVICES: Final = {
    subjects.SUBMIT: subjects.SUBMIT,
    subjects.PUBLISHER_CANCEL: subjects.CANCEL,
    subjects.SUBMIT_REQUEST: subjects.SUBMIT_REQUEST,
    subjects.JOB_GET: subjects.JOB_GET,
    subjects.JOB_WITHDRAW: subjects.JOB_WITHDRAW,
    subjects.SNAPSHOT_REQUEST: subjects.SNAPSHOT_REQUEST,
}
_PAGED_REPLIES: Final = (subjects.SNAPSHOT_REQUEST,)


def render(state: State, store: str) -> str:
    """The whole file, less the address. `store` is the folder for the streams.

    With worker identities, which need NATS 2.10, the verifier lets workers in by their own tokens.
    """

    def user(name: str, publish: Any, subscribe: Any) -> dict[str, Any]:
        allowed = {"publish": {"allow": list(publish)}, "subscribe": {"allow": list(subscribe)}}
        return {"user": name, "password": state.nats[name], "permissions": allowed}

    def outside_account(name: str, services: Mapping[str, str]) -> dict[str, Any]:
        """Its one user may publish only to the services that it imports."""
        imports = [*_imports("stream", _EXPORTED_STREAMS), *_imports("service", services)]
        return {"users": [user(name, services.values(), _PUBLIC_SUBSCRIBES)], "imports": imports}

    users = [user(name, _publishes(name), _subscribes(name)) for name in SERVICES]
    if state.shared_worker_login:
        users.append(user("worker", subjects.FROM_WORKERS, _WORKER_SUBSCRIBES))
    mesh = {"jetstream": "enabled", "users": users, "exports": list(_exports())}
    public = outside_account("publisher", _EXPORTED_SERVICES)
    dashboards = outside_account("dashboard", {subject: subject for subject in _PUBLIC_READS})
    config: dict[str, Any] = {
        "max_payload": PACKET_BYTES,
        "jetstream": {
            "store_dir": store,
            "max_file_store": FILE_STORE_BYTES,
            "cipher": "aes",
            "key": state.stream_key,
        },
        "accounts": {MESH: mesh, PUBLIC: public, DASHBOARDS: dashboards},
    }
    if state.worker_identities:
        from capward.mesh.transport import nats_jwt  # cryptography is slow to import

        system_user = user(
            SYSTEM_USER, (nats_jwt.LIST, nats_jwt.KICK, "$SYS._INBOX.>"), (nats_jwt.AUTH, _INBOXES)
        )
        config["accounts"][SYSTEM] = {"users": [system_user]}
        known = [
            each["user"] for account in config["accounts"].values() for each in account["users"]
        ]
        asking = {
            "issuer": nats_jwt.Issuer(state.callout_key).nkey,
            "account": SYSTEM,
            "auth_users": known,
        }
        config["system_account"] = SYSTEM
        config["authorization"] = {"timeout": CALLOUT_SECONDS, "auth_callout": asking}
    return json.dumps(config, indent=2) + "\n"


def _exports() -> Iterator[dict[str, Any]]:
    for subject in _EXPORTED_STREAMS:
        yield {"stream": subject, "accounts": [PUBLIC, DASHBOARDS]}
    for subject in _EXPORTED_SERVICES:
        yield {
            "service": subject,
            "accounts": [PUBLIC, DASHBOARDS] if subject in _PUBLIC_READS else [PUBLIC],
            "response_type": "stream" if subject in _PAGED_REPLIES else "singleton",
            "response_threshold": REPLY_WINDOW,
        }


def _imports(kind: str, names: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    for subject, public_name in names.items():
        renamed = {"to": public_name} if public_name != subject else {}
        yield {kind: {"account": MESH, "subject": subject}, **renamed}


def _publishes(service: str) -> Iterator[str]:
    yield from (f"{subjects.MESH_INBOX}.>", "_R_.>", subjects.EVIDENCE)
    yield from _PUBLISHES.get(service, ())
    for command in _commands(Command):
        if service in _SENDERS.get(command, ("gateway",)):
            yield subjects.command(command.service, command.__name__)
    for event, (announcer, _) in _EVENTS.items():
        if service == announcer:
            yield subjects.event(event.__name__)
    for stream in (*streams.STREAMS, streams.REGISTRY):
        if service == stream.owner and stream.migrations:
            yield f"$JS.API.STREAM.UPDATE.{stream.name}"
    for stream in streams.STREAMS:
        if service == stream.owner:
            yield from _stream_api(stream.name)
            if stream in streams.WORK_QUEUES:  # which removes no more than an acknowledgement can
                yield f"$JS.API.STREAM.MSG.DELETE.{stream.name}"


def _subscribes(service: str) -> Iterator[str]:
    yield from (f"{subjects.inbox_prefix(service)}.>", _DISCOVERY, subjects.command(service, "*"))
    yield from _SUBSCRIBES.get(service, ())
    for event, (_, listeners) in _EVENTS.items():
        if service in listeners:
            yield subjects.event(event.__name__)


def _commands(family: type[Command[Any]]) -> Iterator[type[Command[Any]]]:
    for kind in family.__subclasses__():
        yield from _commands(kind) if kind.__subclasses__() else [kind]


def _stream_api(name: str) -> Iterator[str]:
    """Enough to create and read a stream; nothing that changes, purges or deletes it."""
    for verb in ("STREAM.INFO", "STREAM.CREATE", "STREAM.MSG.GET", "CONSUMER.CREATE"):
        yield f"$JS.API.{verb}.{name}"
    for verb in ("CREATE", "DURABLE.CREATE", "INFO", "DELETE", "MSG.NEXT"):
        yield f"$JS.API.CONSUMER.{verb}.{name}.>"
    yield f"$JS.ACK.{name}.>"
    yield f"$JS.ACK.*.*.{name}.>"  # with a domain and an account in front, on some servers
