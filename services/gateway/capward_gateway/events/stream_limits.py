"""How many event streams a gateway keeps open, and for whom. No I/O.

Keys for all tenants have places of their own, so tenants can never shut the operator out.
"""

from collections.abc import Mapping
from typing import Final

from capward.errors import Code, RefusedError
from capward.mesh.protocol.names import ALL_TENANTS

MAX_STREAMS: Final = 100  # of one tenant whatever its quota, and of the keys for all tenants
MAX_STREAMS_TOGETHER: Final = 2000  # of all tenants together


def check_room(open_streams: Mapping[str, int], holder: str, quota: int) -> None:
    """`holder` is the tenant of the key that asks, and `open_streams` are counted by the same."""
    held = open_streams.get(holder, 0)
    if holder != ALL_TENANTS and held >= quota:
        message = f"the tenant's quota `connections` allows {quota} event streams. Close some."
        raise RefusedError(Code.QUOTA_EXCEEDED, message)
    if held >= MAX_STREAMS:
        whose = "one tenant" if holder else "keys for all tenants"
        message = f"a gateway keeps {MAX_STREAMS} event streams open for {whose}. Close some."
        raise RefusedError(Code.OVERLOADED, message)
    of_tenants = sum(open_streams.values()) - open_streams.get(ALL_TENANTS, 0)
    if holder != ALL_TENANTS and of_tenants >= MAX_STREAMS_TOGETHER:
        raise RefusedError(Code.OVERLOADED, "this gateway has no room for another event stream")
