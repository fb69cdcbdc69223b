"""Bringing what a service keeps in Redis to the format that this release reads.

A store's format is a number in one key. Migration N, counted from 1, takes format N to N + 1.
It is Lua that does a slice of the work, and returns true while more is left. A slice runs only
while the key says N, and the last one raises the number in the same script. So a migration can be
interrupted and repeated, and replicas that start together share it.
"""

from collections.abc import Sequence
from typing import Final

from redis.asyncio import Redis

from capward.mesh.base.errors import SetupError

_SLICE: Final = """#!lua
local function slice()
{}
end
if redis.call('GET', KEYS[1]) == ARGV[1] and not slice() then
  redis.call('SET', KEYS[1], ARGV[2])
end
return redis.call('GET', KEYS[1])
"""


async def migrate(redis: Redis, key: str, migrations: Sequence[str] = ()) -> None:
    """Mark a new store, migrate an older one, and refuse a newer one untouched."""
    current = len(migrations) + 1
    found = await redis.set(key, current, nx=True, get=True) or b"%d" % current
    for number, migration in enumerate(migrations, 1):
        script = redis.register_script(_SLICE.format(migration))
        while found == b"%d" % number:
            found = await script([key], [number, number + 1])
    if isinstance(found, bytes) and found != b"%d" % current:
        raise SetupError(
            f"{key} says format {found.decode(errors='replace')}; this release reads {current}. "
            "Run the release that wrote the data, or a later one."
        )
