"""Closing the connections whose login no longer counts.

A connection is named for its key or worker and for the secret that opened it. So any replica can
list the connections and close some, without disturbing the others.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Final

from capward.errors import Code, RefusedError
from capward.mesh.base.times import now_ms, parse_rfc3339
from capward.mesh.policy import api_keys, bus_rights, callers
from capward.mesh.policy.attestation import Proof
from capward.mesh.policy.authority import KEYS, TENANTS, WORKERS, Authority, Change
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward_verifier.connections import Connection, Connections
from capward_verifier.settings import Settings
from capward_verifier.worker_logins import WorkerLogins, require_attested

SCAN_SECONDS: Final = 20.0  # between looks at all connections, if nothing changes
PAUSE_SECONDS: Final = 0.25


def rights_of(authority: Authority, name: str) -> bus_rights.Rights:
    """For the name that the callout gives a connection. Raise RefusedError if it has ended."""
    if not name.startswith(callers.KEY_USER):
        worker_id, _, credential = name.partition(" ")
        require_attested(authority, worker_id, Proof(credential, offered=True))
        return bus_rights.of_worker(worker_id)
    if key := callers.key_of_connection(authority, name, now_ms()):
        return bus_rights.of_key(authority, key)
    raise RefusedError(Code.UNAUTHENTICATED, "the key has been revoked or rotated")


def _counts(authority: Authority, connection: Connection) -> bool:
    try:
        return rights_of(authority, connection.user).account == connection.account
    except RefusedError:
        return False


def _past_quota(authority: Authority, connections: list[Connection]) -> list[Connection]:
    """The newest of a tenant whose quota was lowered, or whose count Redis has lost."""
    room = Counter(
        {
            bus_rights.tenant_account(number): tenant.quotas.connections
            for number, tenant in authority.accounts.items()
        }
    )
    of_tenants = [each for each in connections if each.account in room]
    found = []
    for each in sorted(of_tenants, key=lambda each: (parse_rfc3339(each.start), each.cid)):
        room[each.account] -= 1
        if room[each.account] < 0:
            found.append(each)
    return found


class EndedLogins:
    def __init__(
        self,
        service: Service[Settings],
        registry: RegistryCopy,
        connections: Connections,
        workers: WorkerLogins,
    ) -> None:
        self._service = service
        self._registry = registry
        self._connections = connections
        self._workers = workers
        self._due = asyncio.Event()
        self._looked_at_ms = 0
        self._own_logins: set[str] = set()  # the workers that were connected at the last look
        self._has_looked = asyncio.Event()

    def start(self) -> None:
        self._due.set()
        self._registry.on_change(self._on_authority)
        self._service.repeat(self._close_when_due, PAUSE_SECONDS)
        self._service.repeat(self._keep_own_logins, SCAN_SECONDS)

    def _on_authority(self, changes: list[Change] | None) -> None:
        if changes is None or any(each.section in (WORKERS, KEYS, TENANTS) for each in changes):
            self._due.set()

    async def _close_when_due(self) -> None:
        ends = map(api_keys.overlap_end, self._registry.authority.keys.values())
        seconds = [end / 1000 - time.time() for end in ends if end > self._looked_at_ms]
        with suppress(TimeoutError):
            await asyncio.wait_for(self._due.wait(), min([SCAN_SECONDS, *seconds]))
        self._due.clear()
        try:
            await self.close_all()
        except Exception:
            self._due.set()
            raise

    async def close_all(self) -> None:
        """It needs no Redis, so that a revocation holds while Redis is down."""
        began_ms = now_ms()
        listed = await self._connections.open_now()
        # After the list, so that a key which another replica has just let in is known here too.
        authority = await self._registry.confirmed()
        ended: list[Connection] = []
        valid: list[Connection] = []
        for each in listed:
            if each.account and " " in each.user:  # no fixed user's name has a space
                (valid if _counts(authority, each) else ended).append(each)
        surplus = _past_quota(authority, valid)
        await asyncio.gather(*map(self._connections.close, ended + surplus))
        self._service.counts["disconnected"] += len(ended + surplus)
        if surplus:
            self._service.refuse(Code.QUOTA_EXCEEDED, len(surplus))
        workers = (each for each in valid if each.account == bus_rights.MESH)
        self._own_logins = {each.user.partition(" ")[0] for each in workers}
        self._looked_at_ms = began_ms
        self._has_looked.set()

    async def _keep_own_logins(self) -> None:
        await self._has_looked.wait()
        await self._workers.note_in_use(self._own_logins)
