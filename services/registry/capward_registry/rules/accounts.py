"""Which of the pool's NATS accounts a tenant gets.

A packet in a stream shows only its account and its time. So a number rests between two
holders, and the second holder's time begins inside that rest.
"""

from typing import Final

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.base.times import parse_rfc3339, rfc3339
from capward_registry.rules.state import FREED_ACCOUNTS_KEY, TENANTS_KEY, Edit, State

REST_MS: Final = 10 * 60_000  # the earlier holder's connections have ended long before
SKEW_MS: Final = 2 * 60_000  # by which the clock of NATS may be behind the registry's


class Account(msgspec.Struct, frozen=True):
    number: int
    since_ms: int
    edits: list[Edit]


def take(state: State, pool_size: int, now: str) -> Account:
    """The lowest number that was never used, or else the one that has been free longest."""
    records = state.data(TENANTS_KEY).values()
    held = {record.get("account") for record in records if isinstance(record, dict)}
    freed = {int(number): at for number, at in state.data(FREED_ACCOUNTS_KEY).items()}
    free = [number for number in range(pool_size) if number not in held]
    if not free:
        raise RefusedError(
            Code.CONFLICT,
            f"all {pool_size} NATS accounts for tenants are in use, and a tenant needs one for "
            "its keys. Remove a tenant, or start the mesh with a larger --tenant-accounts.",
        )
    number = min(free, key=lambda each: freed.get(each, ""))
    if number not in freed:
        return Account(number, 0, [])
    now_ms, rested_ms = parse_rfc3339(now), parse_rfc3339(freed[number]) + REST_MS
    if now_ms < rested_ms:
        raise RefusedError(
            Code.CONFLICT,
            f"the only free NATS accounts of the {pool_size} for tenants were in use until lately. "
            f"Try again after {rfc3339(rested_ms)}, or start the mesh with a larger "
            "--tenant-accounts.",
        )
    return Account(number, now_ms - SKEW_MS, [Edit(FREED_ACCOUNTS_KEY, str(number), None)])


def free(number: int, now: str) -> Edit:
    return Edit(FREED_ACCOUNTS_KEY, str(number), now)
