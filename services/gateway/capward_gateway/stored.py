"""Showing a job's payload and result. Their pointers came from outside, so trust neither."""

from typing import Final

import msgspec
from redis.asyncio import Redis
from redis.exceptions import ResponseError

from capward.errors import RefusedError
from capward.mesh import payloads, store
from capward.mesh.limits import PAYLOAD_BYTES

ABSENT: Final = msgspec.UNSET

Value = msgspec.Raw | msgspec.UnsetType


async def read_json(redis: Redis, pointer: str, prefixes: tuple[str, ...]) -> Value:
    """The value as it is stored, or ABSENT if it is elsewhere, gone, too large or not JSON."""
    key = payloads.key_of(pointer)
    if not key.startswith(prefixes):
        return ABSENT
    try:
        data = await redis.getrange(key, 0, PAYLOAD_BYTES)  # one byte more than the limit
    except ResponseError as error:
        if store.is_outage(error):
            raise
        return ABSENT  # not a string
    if not isinstance(data, bytes) or len(data) > PAYLOAD_BYTES:
        return ABSENT
    try:
        payloads.parse_json(data)
    except RefusedError:
        return ABSENT
    return msgspec.Raw(data)
