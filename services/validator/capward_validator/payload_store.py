"""Reading payloads and results. The bytes under a key never change, so nothing is copied."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from redis.asyncio import Redis

from capward.errors import Code, Refusal
from capward.mesh.base.units import MIB
from capward.mesh.protocol import payloads
from capward.mesh.protocol.limits import INLINE_BYTES, PAYLOAD_BYTES
from capward.mesh.protocol.names import quoted

READ_BYTES: Final = 2 * MIB  # after which one call reads no further value

# Two items for each key. First the key that holds the bytes, if the given one is an upload's name.
# Then the bytes; or their size if that is too large, -1 if absent, -2 if that is too early to say.
# For -3 they are fetched apart, since Lua would copy and hash each of them.
_READ: Final = f"""#!lua flags=no-writes
local room, found = {READ_BYTES}, {{}}
for i, key in ipairs(ARGV) do
  local source, value = '', -1
  if string.sub(key, 1, {len(payloads.UPLOAD_NAME)}) == '{payloads.UPLOAD_NAME}' then
    key = redis.call('GET', key)
    source = key or ''
    if not key and redis.call('EXISTS', '{payloads.UPLOAD_FORMAT}') == 0 then value = -2 end
  end
  local size = key and redis.call('STRLEN', key) or 0
  if size > {PAYLOAD_BYTES} then
    value = size
  elseif size > {INLINE_BYTES} then
    value, room = -3, room - size
  elseif key then
    value, room = redis.call('GET', key) or -1, room - size
  end
  found[2 * i - 1], found[2 * i] = source, value
  if room <= 0 then break end
end
return found
"""


class Stored(NamedTuple):
    source: str  # the key that holds the bytes
    data: bytes | Refusal | None  # None while the payloads service has yet to migrate its store


def missing(key: str) -> Refusal:
    if key.startswith(payloads.UPLOAD_NAME):
        name = quoted(key.partition("\t")[2])
        message = f"nothing is stored at {name}. Store the payload before pointing at it."
    elif key.startswith(payloads.OUTPUT):
        message = "the worker stored no result. Store it before pointing at it."
    else:
        message = "the payload is no longer stored. Submit the job anew."
    return Refusal(Code.PAYLOAD_MISSING, message)


def _stored(key: str, source: bytes, value: bytes | int) -> Stored:
    if isinstance(value, bytes):
        if value or not key.startswith(payloads.OUTPUT):  # an empty output marks a served input
            return Stored(source.decode() or key, value)
    elif value == -2:
        return Stored("", None)
    elif value > 0:
        return Stored("", payloads.too_large(value).refusal)
    return Stored("", missing(key))


class PayloadStore:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._read = redis.register_script(_READ)

    async def read(self, keys: Sequence[str]) -> list[Stored]:
        """The values of the first so many keys, and of one at least."""
        found = await self._read(args=keys)
        sources, values = found[::2], found[1::2]
        if large := [number for number, value in enumerate(values) if value == -3]:
            fetched = await self._redis.mget([sources[each] or keys[each] for each in large])
            if None in fetched:  # claimed or replaced just now
                return await self.read(keys)
            for number, data in zip(large, fetched, strict=True):
                values[number] = data
        return list(map(_stored, keys, sources, values))
