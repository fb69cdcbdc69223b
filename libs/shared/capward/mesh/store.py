"""A service's connection to Redis, and the version of what it keeps there."""

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from capward.mesh.settings import SetupError

REDIS_SECONDS = 10
_BUSY = ("BUSY", "MISCONF", "NOREPLICAS")


def connect(url: str, setting: str = "CAPWARD_REDIS_URL") -> Redis:
    """Connects on first use. One retry replaces a connection that died while idle."""
    try:
        client: Redis = Redis.from_url(
            url,
            protocol=2,
            socket_timeout=REDIS_SECONDS,
            socket_connect_timeout=2,
            retry=Retry(NoBackoff(), 1),
        )
    except ValueError:
        raise SetupError(f"{setting} is not a redis:// URL") from None
    return client


def is_outage(error: BaseException) -> bool:
    """Whether Redis cannot serve now, as opposed to our having asked for something wrong."""
    return isinstance(
        error,
        exceptions.ConnectionError
        | exceptions.TimeoutError
        | exceptions.ReadOnlyError
        | exceptions.OutOfMemoryError,
    ) or (isinstance(error, exceptions.ResponseError) and str(error).startswith(_BUSY))


async def claim_format(redis: Redis, key: str, version: int) -> None:
    """Mark new data with its format, and refuse, untouched, data that has another."""
    found = await redis.set(key, version, nx=True, get=True)
    if isinstance(found, bytes) and found != str(version).encode():
        raise SetupError(
            f"{key} says format {found.decode(errors='replace')}; this release reads {version}. "
            "Run the release that wrote the data, or a later one."
        )
