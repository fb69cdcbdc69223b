"""Single attempts on NATS and Redis. Each is allowed, is denied, or raises UncheckedError.

No server's or library's words are passed on: they may quote a login.
"""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from enum import Enum, auto
from typing import Any, Final, TypeVar, cast

from google.protobuf.message import DecodeError
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from redis import exceptions

from capward.errors import Code
from capward.mesh.base.errors import SetupError
from capward.mesh.connect import logins, redis_client, tls
from capward.mesh.protocol import subjects
from capward.wire.mesh_pb2 import Mesh
from capward.wire.packet_pb2 import BusPacket
from capward_cli.doctor.findings import ANSWER_SECONDS, UncheckedError
from capward_cli.doctor.targets import PARTIES, Target, address_of, each_url

BUSY: Final = (Code.UNAVAILABLE, Code.OVERLOADED, "internal_error")  # these refuse nobody

U = TypeVar("U", "NatsUser", "RedisUser")


class LoginRefusedError(UncheckedError):
    pass


class Denial(Enum):
    NO_PERMISSION = auto()
    NO_COMMAND = auto()
    QUOTA = auto()


class NatsUser:
    def __init__(self, party: str, ca: str) -> None:
        self.party = party
        self._ca = ca
        self.nats = Client()
        self._denials = 0

    async def connect(self, url: str) -> None:
        user, inbox = logins.login_in(url)[0], "_INBOX"
        if self.party.startswith("worker") and user not in ("", logins.SHARED_USER):
            inbox = subjects.worker_inbox(user)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self.nats.connect(
                    each_url(url),
                    name="capward-doctor",
                    inbox_prefix=inbox,
                    error_cb=self._on_error,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    connect_timeout=ANSWER_SECONDS,
                    **tls.nats_options(url, self._ca),
                )
        except (NatsError, OSError, ValueError) as error:
            if "authorization violation" in str(error).lower():
                raise LoginRefusedError(f"NATS refused the login given for {self.party}") from None
            raise UncheckedError(f"NATS at {address_of(url)} cannot be reached") from None

    async def close(self) -> None:
        with suppress(Exception):  # nats-py fails in several ways if it never connected
            await self.nats.close()

    async def _on_error(self, error: Exception) -> None:
        self._denials += "permissions violation" in str(error).lower()  # it shows nowhere else

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except (NatsError, OSError):
            raise UncheckedError(f"NATS stopped answering {self.party}") from None

    async def flush(self) -> None:
        """Return once the server has dealt with all that we sent, and we with its answers."""
        with self._connected():
            await self.nats.flush(ANSWER_SECONDS)  # this can overtake what is still buffered
            while self.nats.pending_data_size:
                await self.nats.flush(ANSWER_SECONDS)
            await self.nats.flush(ANSWER_SECONDS)
        await asyncio.sleep(0)

    async def _allowed(self, attempt: Awaitable[object]) -> bool:
        before = self._denials
        with self._connected():
            await attempt
        await self.flush()
        return self._denials == before

    async def may_publish(
        self,
        subject: str,
        data: bytes = b"",
        reply: str = "",
        headers: dict[str, str] | None = None,
    ) -> bool:
        return await self._allowed(self.nats.publish(subject, data, reply, headers))

    async def send(self, subject: str, packet: BusPacket, **headers: str) -> None:
        if not await self.may_publish(subject, packet.SerializeToString(), "", headers or None):
            raise UncheckedError(f"the login for {self.party} cannot send on {subject}")

    async def ask(self, subject: str, packet: BusPacket) -> Mesh:
        try:
            answer = await self.nats.request(subject, packet.SerializeToString(), ANSWER_SECONDS)
            mesh = BusPacket.FromString(answer.data).mesh
        except (NatsError, OSError, DecodeError):
            raise UncheckedError(f"no service answers {self.party} on {subject}") from None
        if mesh.refusal.code in BUSY:
            raise UncheckedError(f"{self.party} got {mesh.refusal.code} on {subject}")
        return mesh

    async def hear(self, subject: str) -> list[bytes]:
        """The messages as they come. Only for a throw-away login, which should hear its own."""
        heard: list[bytes] = []

        async def receive(message: Msg) -> None:
            heard.append(message.data)

        if not await self._allowed(self.nats.subscribe(subject, cb=receive)):
            raise UncheckedError(f"the login for {self.party} cannot listen on {subject}")
        return heard

    async def may_subscribe(self, subject: str) -> bool:
        async def subscribe_briefly() -> None:
            await (await self.nats.subscribe(subject)).unsubscribe()

        return await self._allowed(subscribe_briefly())

    async def is_answered(self, subject: str, data: bytes) -> bool:
        with suppress(NatsError, OSError):
            await self.nats.request(subject, data, ANSWER_SECONDS)
            return True
        return False

    async def watch(self, subject: str, only: bytes | None = None) -> asyncio.Event | None:
        """An event that a message sets, or None if we may not listen. No message is kept."""
        heard = asyncio.Event()

        async def receive(message: Msg) -> None:
            if message.data and only in (None, message.data):  # an empty one is a status
                heard.set()

        return heard if await self._allowed(self.nats.subscribe(subject, cb=receive)) else None


class RedisUser:
    def __init__(self, party: str, ca: str) -> None:
        self.party = party
        self._ca = ca
        self._client: Any = None

    async def connect(self, url: str) -> None:
        try:
            self._client = redis_client.connect(url, ca=self._ca)
            await self._client.ping()
        except exceptions.NoPermissionError:
            return  # it is logged in all the same
        except exceptions.AuthenticationError:
            raise LoginRefusedError(f"Redis refused the login given for {self.party}") from None
        except (exceptions.RedisError, OSError, SetupError, TypeError):
            raise UncheckedError(f"Redis at {address_of(url)} cannot be reached") from None

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()

    @property
    def primary(self) -> str:
        """The address that the Sentinels name, or "" without them."""
        return redis_client.primary_of(self._client)

    async def run(self, *command: str) -> Any:
        """The reply, or a Denial."""
        try:
            return await self._client.execute_command(*command)
        except exceptions.NoPermissionError:
            return Denial.NO_PERMISSION
        except (exceptions.RedisError, OSError) as error:
            if str(error).startswith(Code.QUOTA_EXCEEDED):
                return Denial.QUOTA
            if str(error).startswith("unknown command"):
                return Denial.NO_COMMAND
            raise UncheckedError(
                f"Redis failed {self.party}'s {command[0]} ({type(error).__name__})"
            ) from None

    async def may(self, *command: str) -> bool:
        return not isinstance(await self.run(*command), Denial)

    async def is_payload_port(self) -> bool:
        info = await self.run("INFO")
        return isinstance(info, dict) and "capward_version" in info


class Connections:
    """Logs each party in once, when it is first needed."""

    def __init__(self, target: Target, stack: AsyncExitStack) -> None:
        self.target = target
        self.stack = stack
        self._users: dict[tuple[str, str], Any] = {}

    async def nats(self, party: str) -> NatsUser:
        return await self._login("NATS", NatsUser(party, self.target.ca), self.target.nats)

    async def redis(self, party: str) -> RedisUser:
        return await self._login("Redis", RedisUser(party, self.target.ca), self.target.redis)

    async def admitted(self, kind: type[U], party: str, url: str) -> U | None:
        """A new connection, or None if the server refuses the login."""
        user = kind(party, self.target.ca)
        self.stack.push_async_callback(user.close)
        try:
            await user.connect(url)
        except LoginRefusedError:
            return None
        return user

    async def _login(self, server: str, user: U, urls: dict[str, str]) -> U:
        key, option = (server, user.party), f"--{server.lower()} {user.party}=URL"
        if user.party not in PARTIES:  # one of the doctor's own, at that role's address
            option = f"--{server.lower()} publisher=URL and worker=URL"
        if user.party not in urls:
            raise UncheckedError(f"no {server} login is known for {user.party} ({option})")
        if key not in self._users:
            self.stack.push_async_callback(user.close)
            try:
                await user.connect(urls[user.party])
                self._users[key] = user
            except UncheckedError as error:
                self._users[key] = error
                if "@" not in urls[user.party] and isinstance(error, LoginRefusedError):
                    self._users[key] = UncheckedError(
                        f"{server} wants a login, and none is known for {user.party} ({option})"
                    )
        if isinstance(found := self._users[key], UncheckedError):
            raise found
        return cast(U, found)
