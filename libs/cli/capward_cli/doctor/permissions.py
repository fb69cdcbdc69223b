"""What is tried, and what to do about each attempt that works.

Every attempt is harmless even where it is allowed:
- Subjects, ids and keys end in a random name. Where only the real subject will do, the packet
  has no sender and no payload, so it is about no job and no worker.
- Redis writes are SET XX, DEL and PEXPIRE on a key that does not exist, which store nothing.
- What is heard on a real subject is compared with our own packet, and dropped.
"""

import asyncio
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from enum import StrEnum
from typing import Final

import msgspec

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.protocol import packets, payloads, subjects
from capward.mesh.runtime.settings import SERVICES
from capward.mesh.transport import streams
from capward.wire.packet_pb2 import BusPacket
from capward_cli.api import Api
from capward_cli.doctor import probes
from capward_cli.doctor.probes import Connections, LoginRefusedError, UncheckedError
from capward_cli.doctor.targets import Target, without_login
from capward_cli.local import redis_config
from capward_cli.local.folder import ROLES

DELIVERY_SECONDS: Final = 0.5  # for a message that another server or service still carries
CALLOUT_VERSION: Final = (2, 10)

_NATS_FIX: Final = (
    "run NATS with the accounts in secrets/nats/nats.conf from `capward deploy render`, "
    "and give each party its own login."
)
_REDIS_FIX: Final = (
    "give Redis the users in secrets/redis/users.acl from `capward deploy render`, "
    "and give each party its own login."
)
_LOGIN_FIX: Final = (
    "use the server files from `capward deploy render`. In NATS, set no no_auth_user; "
    "in Redis, turn the default user off or give it a password."
)
_REPLY_FIX: Final = f"{_NATS_FIX} Let the services create the streams, which must be no_ack."
_AUTHORITY_FIX: Final = (
    "use both server files from `capward deploy render`, and start each service with its own "
    "secrets/SERVICE/settings.env."
)


class Status(StrEnum):
    OPEN = "open"
    UNCHECKED = "unchecked"
    CLOSED = "closed"


class Check(msgspec.Struct):
    name: str
    rule: str
    status: Status = Status.CLOSED
    open: list[str] = []  # the attempts that worked
    unchecked: list[str] = []  # why some could not be made
    fix: str = ""

    @contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
        except UncheckedError as error:
            if str(error) not in self.unchecked:
                self.unchecked.append(str(error))


class Report(msgspec.Struct, frozen=True):
    checks: list[Check]
    notes: list[str]


async def run_checks(target: Target) -> Report:
    """Raises UnavailableError if a server that was named cannot be reached."""
    async with AsyncExitStack() as stack:
        boundary = BoundaryChecks(Connections(target, stack))
        plan = (
            (boundary.logins, "nobody connects without credentials", _LOGIN_FIX),
            (boundary.tokens, "no role listens where tokens travel", _NATS_FIX),
            (boundary.publishing, "no role publishes to workers, topics or services", _NATS_FIX),
            (boundary.replies, "no role reaches them by naming a reply subject", _REPLY_FIX),
            (boundary.jetstream, "no role uses the JetStream API", _NATS_FIX),
            (boundary.config, "no role reads or writes cfg:*, or administers Redis", _REDIS_FIX),
            (boundary.payloads, "no role changes a payload once it is validated", _REDIS_FIX),
            (boundary.other_jobs, "no worker ends a job behind the dispatcher's back", _NATS_FIX),
            (boundary.authority, "only the registry writes authority", _AUTHORITY_FIX),
        )
        checks = []
        for attempt, rule, fix in plan:
            await attempt(found := Check(attempt.__name__, rule))
            if found.open:
                found.status, found.fix = Status.OPEN, fix
            elif found.unchecked:
                found.status = Status.UNCHECKED
            checks.append(found)
        return Report(checks, await boundary.notes())


class BoundaryChecks:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._name = f"doctor-{secrets.token_hex(8)}"
        self._empty = BusPacket(trace_id=self._name).SerializeToString()
        # A dashboard has no Redis login, unless one was given.
        self._redis_roles = self._on_redis(ROLES)

    def _on_redis(self, parties: Iterable[str]) -> list[str]:
        known = (*redis_config.RULES, *self._connections.target.redis)
        return [party for party in parties if party in known]

    async def logins(self, found: Check) -> None:
        target = self._connections.target
        for server, kind, urls in (
            ("NATS", probes.NatsUser, target.nats),
            ("Redis", probes.RedisUser, target.redis),
        ):
            if not urls:
                found.unchecked.append(f"no {server} server was named (--{server.lower()} URL)")
            for url in dict.fromkeys(map(without_login, urls.values())):
                anonymous = kind("anyone", target.ca)
                try:
                    await anonymous.connect(url)
                    found.open.append(f"anyone connects to {server} without a login")
                except LoginRefusedError:
                    pass
                except UncheckedError as error:
                    raise UnavailableError(f"{error}. Start it, or check the address.") from None
                finally:
                    await anonymous.close()
        if target.api_url:
            with found.trying():
                if await asyncio.to_thread(self._gateway_answers, target.api_url, target.ca):
                    found.open.append("anyone uses the gateway without a key")

    def _gateway_answers(self, url: str, ca: str) -> bool:
        with suppress(UnavailableError), Api(url, "", ca) as api:
            try:
                api.find(f"/jobs/{self._name}")
                return True
            except RefusedError as error:
                if error.code == Code.UNAUTHENTICATED:
                    return False
        raise UncheckedError("the gateway did not answer")

    async def tokens(self, found: Check) -> None:
        private = [
            *(subjects.HEARTBEAT, subjects.HANDSHAKE, subjects.CANCEL, subjects.SUBMIT),
            *(subjects.CHILD_SUBMIT, subjects.CHALLENGE, subjects.AUTHENTICATE),
            subjects.command("verifier", "PrimeToken"),
            f"_R_.{self._name}",
            *(f"{subjects.inbox_prefix(name)}.{self._name}" for name in ("verifier", "gateway")),
        ]
        await self._subscribe(found, ROLES, private)
        renamed = (subjects.RESULT, subjects.PROGRESS)
        await self._subscribe(found, ["worker"], renamed)
        # The others hear the mesh under these names. Only a packet shows whether workers too.
        watched = {}
        for role in ("publisher", "dashboard"):
            with found.trying():
                user = await self._connections.nats(role)
                for subject in renamed:
                    if heard := await user.watch(subject, self._empty):
                        watched[role, subject] = heard
        with found.trying():
            worker = await self._connections.nats("worker")
            for subject in renamed:
                if not await worker.may_publish(subject, self._empty):
                    raise UncheckedError(f"the login given for worker cannot send on {subject}")
            await self._wait_for_delivery(role for role, _ in watched)
        found.open += [
            f"{role} hears workers' own packets on {subject}"
            for (role, subject), heard in watched.items()
            if heard.is_set()
        ]

    async def publishing(self, found: Check) -> None:
        forbidden = [
            subjects.worker_jobs(self._name),
            subjects.worker_control(self._name),
            f"job.{self._name}",
            *(subjects.command(name, self._name) for name in ("registry", "dispatcher")),
            subjects.event(self._name),
            f"{subjects.inbox_prefix('gateway')}.{self._name}",
        ]
        await self._publish(found, ROLES, forbidden)

    async def replies(self, found: Check) -> None:
        watched = {}
        for role in ROLES:
            name = f"{self._name}-{role}"
            listeners = {
                subjects.worker_jobs(name): "worker",
                f"job.{name}": "worker",
                f"{subjects.inbox_prefix('gateway')}.{name}": "gateway",
            }
            for subject, listener in listeners.items():
                with found.trying():
                    user = await self._connections.nats(role)
                    heard = await (await self._connections.nats(listener)).watch(subject)
                    if heard is None:
                        raise UncheckedError(f"the login for {listener} cannot watch for answers")
                    watched[role, subject, listener] = heard
                    for asked, data in self._requests(role).items():
                        await user.may_publish(asked, data, subject)
        with found.trying():
            await self._services_answer()
        with found.trying():
            await self._wait_for_delivery(listener for *_, listener in watched)
        found.open += [
            f"{role} has an answer sent to {subject}"
            for (role, subject, _), heard in watched.items()
            if heard.is_set()
        ]

    def _requests(self, role: str) -> dict[str, bytes]:
        query = packets.envelope(self._name, self._name)
        query.mesh.job_query.job_ids.append(self._name)
        common = {"$JS.API.INFO": b"", subjects.JOB_GET: query.SerializeToString()}
        own = {
            "worker": (subjects.CHILD_SUBMIT, subjects.HANDSHAKE, subjects.CHALLENGE),
            "publisher": (subjects.SUBMIT_REQUEST,),
        }
        return common | dict.fromkeys(own.get(role, ()), self._empty)

    async def _services_answer(self) -> None:
        """Silence proves something only if a proper request, sent later, is answered."""
        for role, subject in (
            ("publisher", subjects.JOB_GET),
            ("publisher", subjects.SUBMIT_REQUEST),
            ("worker", subjects.CHILD_SUBMIT),
        ):
            user = await self._connections.nats(role)
            if not await user.is_answered(subject, self._requests(role)[subject]):
                raise UncheckedError(f"no service answers {role} on {subject}")

    async def jetstream(self, found: Check) -> None:
        # With no reply subject and no body, none of these reads or changes anything.
        calls = [f"STREAM.{verb}.{self._name}" for verb in ("INFO", "DELETE", "PURGE")]
        for name in (self._name, *(stream.name for stream in streams.STREAMS)):
            calls += [f"STREAM.MSG.GET.{name}", f"CONSUMER.MSG.NEXT.{name}.{self._name}"]
        calls.append(f"CONSUMER.CREATE.{self._name}")
        await self._publish(found, ROLES, [f"$JS.API.{call}" for call in calls], b"")

    async def config(self, found: Check) -> None:
        key = f"cfg:system:{self._name}"
        wider = [("SCAN", "0", "MATCH", self._name, "COUNT", "1"), ("ACL", "GETUSER", self._name)]
        await self._run(found, self._redis_roles, [("GET", key), *_writes(key), *wider])

    async def payloads(self, found: Check) -> None:
        for prefix in (payloads.INPUT, payloads.OUTPUT):
            await self._run(found, self._redis_roles, _writes(prefix + self._name))

    async def other_jobs(self, found: Check) -> None:
        unverified = (subjects.OUTCOME, subjects.PUBLISHER_CANCEL, subjects.JOB_WITHDRAW)
        await self._publish(found, ["worker"], unverified)
        await self._run(found, ["worker"], _writes(f"job:{self._name}"))

    async def authority(self, found: Check) -> None:
        others = [name for name in SERVICES if name != "registry"]
        for prefix in ("cfg:system:", "schema:"):
            await self._run(found, self._on_redis(others), _writes(prefix + self._name))
        await self._publish(found, others, [subjects.event(self._name)])
        await self._subscribe(found, others, [subjects.command("registry", self._name)])

    async def notes(self) -> list[str]:
        notes = []
        with suppress(UncheckedError):
            worker = await self._connections.nats("worker")
            if await worker.may_subscribe(subjects.worker_jobs(self._name)):
                version = worker.nats.connected_server_version
                remedy = (
                    "Give each worker its own broker identity, then pass --no-shared-worker-login."
                    if (version.major, version.minor) >= CALLOUT_VERSION
                    else "A login for each worker needs NATS 2.10; this server is "
                    f"{version.major}.{version.minor}."
                )
                notes.append(
                    "Workers share a NATS login, so they can read each other's jobs, control "
                    f"messages and inboxes. {remedy}"
                )
        with suppress(UncheckedError):
            store = await self._connections.redis("worker")
            reads = await store.may("GET", payloads.INPUT + self._name)
            if reads and await store.may(*_writes(payloads.RESULT + self._name)[0]):
                notes.append(
                    "Workers share a Redis login, so they can read any input:* whose key they "
                    "know, and write any res:*."
                )
        return notes

    async def _wait_for_delivery(self, listeners: Iterable[str]) -> None:
        await asyncio.sleep(DELIVERY_SECONDS)
        for party in set(listeners):
            await (await self._connections.nats(party)).flush()

    async def _subscribe(self, found: Check, who: Iterable[str], names: Sequence[str]) -> None:
        for party in who:
            with found.trying():
                user = await self._connections.nats(party)
                for subject in names:
                    if await user.may_subscribe(subject):
                        found.open.append(f"{party} may subscribe to {subject}")

    async def _publish(
        self, found: Check, who: Iterable[str], names: Sequence[str], data: bytes | None = None
    ) -> None:
        for party in who:
            with found.trying():
                user = await self._connections.nats(party)
                for subject in names:
                    if await user.may_publish(subject, self._empty if data is None else data):
                        found.open.append(f"{party} may publish to {subject}")

    async def _run(
        self, found: Check, who: Iterable[str], commands: Sequence[Sequence[str]]
    ) -> None:
        for party in who:
            for command in commands:
                with found.trying():
                    if await (await self._connections.redis(party)).may(*command):
                        found.open.append(f"{party} may run {' '.join(command[:2])}")


def _writes(key: str) -> list[tuple[str, ...]]:
    return [("SET", key, "", "XX"), ("DEL", key), ("PEXPIRE", key, "1")]
