"""Where a backup gets the registry's keys. Either way it uses the registry's own login."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Final
from urllib.parse import urlsplit

import msgspec
import nats
from nats.errors import Error as NatsError
from redis.exceptions import AuthenticationError, RedisError

from capward.errors import UnavailableError
from capward.mesh.api.registry import ReadStoredKeys
from capward.mesh.base.environment import is_sentinel_url
from capward.mesh.base.errors import SetupError
from capward.mesh.connect import redis_client, sentinel, tls
from capward.mesh.connect.connection_file import ConnectionFile
from capward.mesh.protocol import subjects
from capward.mesh.transport.bus import Bus
from capward_cli.exits import InputError
from capward_cli.local.folder import Folder, State
from capward_registry.store import stored_keys
from capward_registry.store.stored_keys import Entry

USER: Final = "registry"
ANSWER_SECONDS: Final = 60
Read = Callable[[], Coroutine[Any, Any, list[Entry]]]


def choose(folder: Folder, state: State, logins: ConnectionFile, redis_url: str, ca: str) -> Read:
    """Redis, if its address is given or among the folder's secrets; or else the service."""
    secret = folder.secrets(USER) / "redis_url"
    if url := redis_url or (secret.read_text().strip() if secret.exists() else ""):
        _check_redis_url(url)
        return partial(from_redis, _with_login(url, state.redis[USER]), ca)
    servers = [_with_login(url, state.nats[USER]) for url in logins.nats["publisher"].split(",")]
    return partial(from_service, servers, ca)


def _check_redis_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        if is_sentinel_url(url):
            sentinel.parse(url, "--redis")
        elif parts.scheme not in ("redis", "rediss") or not parts.hostname or parts.port == 0:
            raise ValueError
    except (ValueError, SetupError):
        raise InputError("--redis is not a URL such as redis://127.0.0.1:6379") from None


def _address(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _with_login(url: str, password: str) -> str:
    return urlsplit(url)._replace(netloc=f"{USER}:{password}@{_address(url)}").geturl()


async def from_redis(url: str, ca: str) -> list[Entry]:
    redis, where = redis_client.connect(url, "--redis", ca), _address(url)
    try:
        entries = await stored_keys.read(redis)
    except AuthenticationError:
        raise InputError(
            f"{where} does not know this folder's registry user. "
            "Name the mesh's own Redis, not its payload port."
        ) from None
    except RedisError as error:
        cause = tls.distrust(error, "Redis") or f"Redis at {where} cannot be read: {error}"
        raise UnavailableError(cause) from None
    finally:
        await redis.aclose()
    if not entries:
        raise UnavailableError(f"Redis at {where} holds no registry")
    return entries


async def from_service(servers: list[str], ca: str) -> list[Entry]:
    failures: list[Exception] = []

    async def note(error: Exception) -> None:
        failures.append(error)

    try:
        client = await nats.connect(
            servers,
            inbox_prefix=subjects.inbox_prefix(USER),
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            error_cb=note,
            **tls.nats_options(",".join(servers), ca),
        )
    except (NatsError, OSError) as error:
        cause = failures[-1] if failures else error
        plain = f"NATS at {_address(servers[0])} cannot be reached as the registry: {cause}"
        raise UnavailableError(tls.distrust(cause, "NATS") or plain) from None
    async with client:
        bus = Bus(client, "backup")
        await bus.open()
        answer = await bus.ask(ReadStoredKeys(), ANSWER_SECONDS)
    return msgspec.msgpack.decode(answer, type=list[Entry])
