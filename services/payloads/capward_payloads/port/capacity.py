"""How many connections, and how much memory, each party may hold in one replica. No I/O.

Connections that have not logged in are counted apart. When there are too many, the oldest from the
address with the most gives way, so that strangers cannot keep out a party that logs in at once.
"""

from collections import Counter
from typing import Final, Generic, TypeVar

from capward.errors import Code, RefusedError
from capward.mesh.base.units import MIB
from capward.mesh.policy.authority import Authority
from capward.mesh.protocol.names import quoted
from capward_payloads.port.logins import Holder

CONNECTIONS: Final = 10_000  # that have logged in
STRANGERS: Final = 1024  # that have not
WORKER_CONNECTIONS: Final = 1000
FEW_CONNECTIONS: Final = 16  # the last tenth of all is kept for holders that have fewer
HOLDER_BYTES: Final = 256 * MIB  # of commands and replies in memory
BUSY_BYTES: Final = 1024 * MIB  # once all hold this much together, each gets only FEW_BYTES
FEW_BYTES: Final = 16 * MIB

T = TypeVar("T")


class Strangers(Generic[T]):
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._addresses: dict[T, str] = {}
        self._by_address: dict[str, dict[T, None]] = {}  # each in the order of arrival

    def add(self, connection: T, address: str) -> T | None:
        """The connection that must give way to this one, if any."""
        evicted = None
        if len(self._addresses) >= self._limit:
            evicted = next(iter(max(self._by_address.values(), key=len)))
            self.remove(evicted)
        self._addresses[connection] = address
        self._by_address.setdefault(address, {})[connection] = None
        return evicted

    def remove(self, connection: T) -> None:
        if (address := self._addresses.pop(connection, None)) is not None:
            del self._by_address[address][connection]
            if not self._by_address[address]:
                del self._by_address[address]


class Capacity:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._connections = Counter[Holder]()
        self._bytes = Counter[Holder]()
        self._all_connections = self._all_bytes = 0

    def enter(self, holder: Holder, authority: Authority) -> None:
        """Count a connection, or raise RefusedError."""
        (kind, name), held = holder, self._connections[holder]
        if kind == "tenant" and held >= (quota := authority.quotas_of(name).connections):
            message = f"the tenant {quoted(name)} has reached its quota connections of {quota}"
            raise RefusedError(Code.QUOTA_EXCEEDED, message)
        if kind == "worker" and held >= WORKER_CONNECTIONS:
            message = f"a worker may have {WORKER_CONNECTIONS} connections to the payload port"
            raise RefusedError(Code.OVERLOADED, message)
        limit = self._limit if held < FEW_CONNECTIONS else self._limit * 9 // 10
        if self._all_connections >= limit:
            message = f"this replica of the payloads service has its limit of {limit} connections"
            raise RefusedError(Code.OVERLOADED, message)
        self._connections[holder] += 1
        self._all_connections += 1

    def leave(self, holder: Holder) -> None:
        self._connections[holder] -= 1
        self._all_connections -= 1
        if not self._connections[holder]:
            del self._connections[holder], self._bytes[holder]

    def hold(self, holder: Holder, change: int) -> None:
        """Count bytes in memory. Having done so, raise RefusedError if they grew past a limit."""
        self._bytes[holder] += change
        self._all_bytes += change
        limit = HOLDER_BYTES if self._all_bytes < BUSY_BYTES else FEW_BYTES
        if change > 0 and self._bytes[holder] > limit:
            raise RefusedError(
                Code.OVERLOADED,
                f"this party's connections hold more than {limit // MIB} MiB of commands and "
                "replies. Send less at once, and read the replies.",
            )
