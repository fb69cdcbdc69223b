"""Reading payloads, and copying the validated bytes to where their writer cannot reach."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Final

from redis.asyncio import Redis

from capward.errors import Code, Refusal
from capward.mesh.base.units import MIB
from capward.mesh.protocol import payloads
from capward.mesh.protocol.limits import PAYLOAD_BYTES
from capward.mesh.protocol.names import quoted

READ_BYTES: Final = 16 * MIB  # in one call, so that a batch of large payloads fits in memory
UNCLAIMED_MS: Final = 60_000  # a copy waits so long for the dispatcher, which then asks for another

# For each key its value; or its size if it is too large, -1 if absent, -2 if it is no string.
_READ: Final = """#!lua flags=no-writes
local limit, room, found = tonumber(ARGV[1]), tonumber(ARGV[2]), {}
for i = 3, #ARGV do
  local size = redis.pcall('STRLEN', ARGV[i])
  if type(size) == 'table' then
    if not string.find(size.err, 'WRONGTYPE') then return size end
    found[i - 2] = -2
  elseif size > limit then
    found[i - 2] = size
  else
    found[i - 2] = redis.call('GET', ARGV[i]) or -1
    room = room - size
    if room <= 0 then break end
  end
end
return found
"""
# A key holds the digest of its value, so one that exists is right already.
_SEAL: Final = """#!lua
for i = 2, #ARGV, 2 do
  if not redis.call('SET', ARGV[i], ARGV[i + 1], 'NX', 'PX', ARGV[1]) then
    redis.call('PEXPIRE', ARGV[i], ARGV[1], 'GT')
  end
end
"""


def _fault(key: str, sign: int) -> Refusal:
    if sign == -1:
        message = f"nothing is stored at {quoted(key)}. Store the payload before pointing at it."
        return Refusal(Code.PAYLOAD_MISSING, message)
    if sign == -2:
        return Refusal(Code.PAYLOAD_NOT_JSON, f"{quoted(key)} is not a Redis string")
    return payloads.too_large(sign).refusal


class PayloadStore:
    def __init__(self, redis: Redis) -> None:
        self._read = redis.register_script(_READ)
        self._seal = redis.register_script(_SEAL)

    async def read(self, keys: Sequence[str]) -> AsyncIterator[list[bytes | Refusal]]:
        """The values in order, in as few pieces as fit."""
        while keys:
            found = await self._read(args=[PAYLOAD_BYTES, READ_BYTES, *keys])
            yield [
                value if isinstance(value, bytes) else _fault(key, value)
                for key, value in zip(keys, found, strict=False)
            ]
            keys = keys[len(found) :]

    async def seal(self, copies: Mapping[str, bytes]) -> None:
        if copies:
            await self._seal(args=[UNCLAIMED_MS, *(x for pair in copies.items() for x in pair)])
