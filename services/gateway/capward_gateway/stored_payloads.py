"""Reads a job's payload or result from Redis. Both the pointer and the value are untrusted."""

from typing import Final

import msgspec
from redis.asyncio import Redis
from redis.exceptions import ResponseError

from capward.errors import RefusedError
from capward.mesh.connect import redis_client
from capward.mesh.protocol import payloads
from capward.mesh.protocol.limits import PAYLOAD_BYTES

ABSENT: Final = msgspec.UNSET

Value = msgspec.Raw | msgspec.UnsetType


async def read(redis: Redis, pointer: str, prefixes: tuple[str, ...]) -> bytes:
    """Empty if the key has none of the `prefixes`, or the value is missing or too large."""
    key = payloads.key_of(pointer)
    if not key.startswith(prefixes):
        return b""
    try:
        data = await redis.getrange(key, 0, PAYLOAD_BYTES)  # one byte more than the limit
    except ResponseError as error:
        if redis_client.is_outage(error):
            raise
        return b""  # not a string
    return data if isinstance(data, bytes) and len(data) <= PAYLOAD_BYTES else b""


def as_json(data: bytes) -> Value:
    try:
        payloads.parse_json(data)
    except RefusedError:
        return ABSENT
    return msgspec.Raw(data)


async def read_json(redis: Redis, pointer: str, prefixes: tuple[str, ...]) -> Value:
    return as_json(await read(redis, pointer, prefixes))
