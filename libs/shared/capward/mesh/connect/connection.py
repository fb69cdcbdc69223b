"""How a worker or a client connects to NATS and Redis."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Final, TypeVar

import msgspec
from nats.aio.client import Client
from nats.errors import Error as NatsError
from nats.errors import SlowConsumerError
from redis import exceptions
from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.base.environment import lookup
from capward.mesh.base.units import MIB
from capward.mesh.connect import connection_file, redis_client, tls

T = TypeVar("T")

CONNECT_SECONDS: Final = 5.0
RETRY_SECONDS: Final = 0.25
_THROUGH_OUTAGES: Final = AsyncRetrying(
    retry=retry_if_exception_type(exceptions.RedisError), wait=wait_fixed(RETRY_SECONDS)
)


class Logins(msgspec.Struct, frozen=True):
    nats: str
    redis: str
    ca: str = ""  # the file that tls:// and rediss:// servers are checked against

    def __repr__(self) -> str:
        return "Logins(...)"

    @classmethod
    def find(
        cls,
        role: str,
        nats: str | None,
        redis: str | None,
        environment: Mapping[str, str] = os.environ,
    ) -> "Logins":
        """What is given; else NATS_URL and REDIS_URL; else the role's logins in a local mesh."""
        nats = nats or lookup(environment, "NATS_URL")
        redis = redis or lookup(environment, "REDIS_URL")
        ca = tls.ca_from(environment)
        if nats and redis:
            return cls(nats, redis, ca)
        folder = connection_file.default_directory(environment)
        if not (folder / connection_file.FILE_NAME).exists():
            raise UnavailableError(
                f"{'REDIS_URL' if nats else 'NATS_URL'} is not set, and no mesh is running in "
                f"{folder}. Start one with `capward up`, or see `capward env --role {role}`."
            )
        local = connection_file.read(folder)
        return cls(nats or local.nats[role], redis or local.redis[role], ca or local.tls_ca)


class Connection:
    """Reconnects for as long as it is open."""

    def __init__(self, logins: Logins, name: str, log: logging.Logger, **login: Any) -> None:
        self._login = login
        self.nats = Client()
        self.redis: Any = redis_client.connect(logins.redis, "REDIS_URL", logins.ca)
        self.on_missed_messages: Callable[[], None] = lambda: None
        self._logins = logins
        self._name = name
        self._log = log
        self._last_error = "no answer"
        self._refused = asyncio.Event()
        self._failures = tls.CertificateFailures(logins.nats)
        self._tls_failure = ""
        self._reached_redis = False

    async def open(self, *, wait_forever: bool = False) -> None:
        """Connect to NATS. Redis is connected to on first use."""
        seconds = None if wait_forever else CONNECT_SECONDS
        connecting = asyncio.create_task(self._connect())
        refused = asyncio.create_task(self._refused.wait())
        try:
            await asyncio.wait(
                [connecting, refused], timeout=seconds, return_when="FIRST_COMPLETED"
            )
            if connecting.done():
                return connecting.result()
        finally:
            connecting.cancel()
            refused.cancel()
        if self._tls_failure:
            raise UnavailableError(self._tls_failure)
        if self._refused.is_set():
            raise RefusedError(Code.UNAUTHENTICATED, "NATS refused the login in NATS_URL")
        raise UnavailableError(f"NATS cannot be reached: {self._last_error}")

    async def _connect(self) -> None:
        try:
            await self.nats.connect(
                self._logins.nats.split(","),
                name=self._name,
                **tls.nats_options(self._logins.nats, self._logins.ca),
                max_reconnect_attempts=-1,
                reconnect_time_wait=RETRY_SECONDS,  # type: ignore[arg-type]
                ping_interval=5,
                pending_size=8 * MIB,
                error_cb=self._on_error,
                reconnected_cb=self._on_reconnect,
                **self._login,
            )
        except (NatsError, ValueError):
            raise RefusedError(Code.INVALID_REQUEST, "NATS_URL is not a nats:// URL") from None
        self._failures.end()

    async def _on_error(self, error: Exception) -> None:
        if cause := self._failures.verdict(error):
            self._tls_failure = cause
            self._refused.set()
            return
        text = str(error) or type(error).__name__
        if isinstance(error, SlowConsumerError):
            self.on_missed_messages()
        elif "authorization violation" in text.lower():
            if self._login:  # NATS says the same while no verifier answers, so go on trying
                text += ": the token is wrong, revoked or expired, or the mesh is down"
            else:
                self._refused.set()
        if "permissions violation" in text:
            text += ". NATS_URL has another role's login; see `capward env --role`"
        if text != self._last_error:
            self._last_error = text
            self._log.warning("NATS: %s", text)

    async def _on_reconnect(self) -> None:
        self._last_error = "no answer"
        self._log.info("reconnected to NATS")
        self.on_missed_messages()

    async def round_trip(self, seconds: int = 2) -> bool:
        """Flush. True if the server has received everything that was published so far."""
        with suppress(NatsError, OSError):
            for _ in range(2):  # the first ping can overtake what is still buffered
                if not self.nats.is_connected:
                    return False
                await self.nats.flush(seconds)
            return True
        return False

    async def stored(self, action: Callable[[], Awaitable[T]]) -> T:
        """Run a Redis call, and retry it for as long as Redis is down."""
        try:  # the first try is on each job's path, where tenacity would add 50 microseconds
            return await self._call_redis(action)
        except exceptions.RedisError as error:
            self._log.warning("waiting for Redis: %s", error)
        return await _THROUGH_OUTAGES.copy()(self._call_redis, action)

    async def _call_redis(self, action: Callable[[], Awaitable[T]]) -> T:
        """Raises RedisError only for an outage."""
        try:
            answer = await action()
        except (exceptions.AuthenticationError, exceptions.NoPermissionError):
            message = "Redis refused the login in REDIS_URL, or it is another role's"
            raise RefusedError(Code.FORBIDDEN, message) from None
        except exceptions.RedisError as error:
            if not self._reached_redis and (cause := tls.distrust(error, "Redis")):
                raise UnavailableError(cause) from None
            if not redis_client.is_outage(error):
                raise UnavailableError(f"Redis: {error}") from None
            raise
        self._reached_redis = True
        return answer

    async def close(self) -> None:
        with suppress(NatsError, OSError, AssertionError):  # it asserts that it was connected
            await self.nats.close()
        await self.redis.aclose()
