"""This replica's copy of the registry: keeping it current, and announcing its revision.

One lock covers reading, swapping and announcing. A revision is therefore never announced
before the changes that led to it, and our own write is never taken for a step backwards.
With a history, nothing is read from a Redis before it has every write that is in there.
"""

import asyncio
import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace
from nats.errors import Error as NatsError

from capward.mesh.api.registry import AuthorityAnnounced
from capward.mesh.base import formats
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.policy.authority import Change
from capward.mesh.protocol.limits import PAGE_BYTES
from capward.mesh.runtime.service import Service
from capward.mesh.transport import evidence
from capward_registry import journal
from capward_registry.history import History, Write
from capward_registry.migrations import MIGRATIONS
from capward_registry.settings import Settings
from capward_registry.state import SCHEMA_INDEX, SECTIONS, Edit, Rule, changes_of
from capward_registry.storage import HEAD_KEY, Copy, Head, Storage


class Keeper:
    def __init__(
        self,
        service: Service[Settings],
        storage: Storage,
        seed: Rule,
        history: History | None = None,
    ) -> None:
        self._service = service
        self._storage = storage
        self._seed = seed
        self._history = history
        self._lock = asyncio.Lock()
        self._copy = Copy()
        self._renew = True  # Redis may hold what replicas have not been told of
        self._announced_at = time.monotonic()

    @property
    def in_touch(self) -> bool:
        """Whether Redis has answered lately enough for replicas to go on working."""
        return time.monotonic() - self._announced_at < self._service.settings.authority_seconds

    async def current(self, keys: Collection[str] = ()) -> Copy:
        """Every write acknowledged so far, by any replica, with these documents read as well."""
        copy = self._copy
        if (
            self._renew
            or await self._storage.raw_head() != copy.raw_head
            or await self._end(copy.head) != copy.head.logged
        ):
            async with self._lock:
                copy = await self._refresh()
        return await self._storage.with_documents(copy, [k for k in keys if k not in SECTIONS])

    async def announce(self) -> None:
        async with self._lock:
            await self._refresh()
            await self._announce(None)
            self._announced_at = time.monotonic()

    async def commit(self, base: Copy, write_id: str, edits: list[Edit]) -> Copy | None:
        """Store and announce the edits, or return None if `base` is no longer current.

        With a history they may take effect even so. The next head then names `write_id`.
        """
        head = base.head.after(write_id, {edit.key for edit in edits})
        async with self._lock:
            if not (logged := await self._log(head, Write(write_id, edits))):
                return None
            stored = await self._storage.swap(base, logged, edits, rfc3339(now_ms()))
            if isinstance(stored, str):
                self._renew |= stored == "edited"
                return None
            self._renew |= not stored.head.follows(self._copy.head)
            self._copy = stored
            changes = list(changes_of(edits))
            await self._announce(
                changes if len(msgspec.json.encode(changes)) < PAGE_BYTES else None
            )
            return stored

    async def _announce(self, changes: list[Change] | None) -> None:
        # Not buffered for later: by then it would confirm a revision that may be old.
        if self._service.bus.nats.is_connected:
            with suppress(NatsError):  # the next announcement makes replicas read it all
                revision = self._copy.head.revision
                await self._service.bus.announce(AuthorityAnnounced(revision, changes))

    async def _end(self, head: Head) -> int:
        return await self._history.end() if self._history else head.logged

    async def _log(self, head: Head, write: Write) -> Head | None:
        """The head to store with the write, or None if another write came first."""
        if not self._history or not write.edits:
            return head
        end = await self._history.append(replace(write, format=head.format), head.logged)
        return replace(head, logged=end) if end else None

    async def _catch_up(self, found: Copy, end: int) -> None:
        """Give Redis the writes that it has lost, or that their writer has yet to give it."""
        assert self._history
        head, edits = found.head, []
        for write in await self._history.between(head.logged, end, not found.raw_head):
            head = head.after(write.id, {edit.key for edit in write.edits})
            head = replace(head, format=max(head.format, write.format))
            edits += write.edits
        unread = {edit.key for edit in edits} - {SCHEMA_INDEX, *SECTIONS}
        base = await self._storage.with_documents(found, sorted(unread))
        stored = await self._storage.swap(base, replace(head, logged=end), edits, rfc3339(now_ms()))
        self._renew |= stored == "edited" or not found.raw_head

    def _report_loss(self, head: Head) -> None:
        facts = {"had_revision": self._copy.head.number, "has_revision": head.number}
        if self._history:
            self._service.log.warning("Redis has lost registry writes; restoring them", **facts)
        else:
            self._service.log.error(
                "Redis has lost registry writes. Check recent changes against the evidence, "
                "revocations above all, and make them again.",
                **facts,
            )

    async def _refresh(self) -> Copy:
        while True:
            found = await self._storage.read(self._copy, everything=self._renew)
            end = await self._end(found.head)  # asked second, so it is not behind by chance
            if not self._renew and not found.head.follows(self._copy.head):
                self._report_loss(found.head)
                self._renew = True
            elif end > found.head.logged:
                await self._catch_up(found, end)
            elif not self._renew and end < found.head.logged:  # the stream was made anew
                self._renew = True
            elif not self._renew and found.head.format < formats.current(MIGRATIONS):
                self._renew = True  # a failover has brought back data from before a migration
            elif not self._renew:
                self._copy = found
                return found
            elif stored := await self._begin_epoch(found, end):
                self._copy, self._renew = stored, False
                return stored

    async def _begin_epoch(self, found: Copy, end: int) -> Copy | None:
        """Migrate older data and seed an empty registry, in the write that begins the epoch."""
        if not found.raw_head:
            await self._storage.index_strays()
            found = await self._storage.read(found, everything=True)
            if found.raw_head:
                return None
        migrations = formats.pending(HEAD_KEY, found.head.format, MIGRATIONS)
        found = await self._storage.with_documents(
            found, [key for migration in migrations for key in migration.documents]
        )
        rules = [migration.rule for migration in migrations]
        edits: list[Edit] = []
        for rule in rules if found.raw_head else [*rules, self._seed]:
            edits += rule(found.state.apply(edits)).edits
        write_id, now = secrets.token_hex(8), rfc3339(now_ms())
        action = "registry.migrate" if found.raw_head else "registry.seed"
        origin = journal.Origin(action, self._service.name, write_id)
        intents = journal.intents(origin, found.state, edits, now)
        await evidence.append(self._service.bus, intents)
        head = found.head.in_new_epoch(self._copy.head).after(write_id, {e.key for e in edits})
        head = replace(head, format=formats.current(MIGRATIONS), logged=end)
        conclude = partial(journal.outcome, time=now, result="unknown")
        try:
            logged = await self._log(head, Write(write_id, edits, first=not found.raw_head))
            stored = await self._storage.swap(found, logged, edits, now) if logged else "conflict"
            if isinstance(stored, str):
                if logged and self._history:  # another replica has stored it for us
                    conclude = partial(conclude, result="applied")
                else:
                    conclude = partial(conclude, result="failed", code="conflict")
                return None
            conclude = partial(conclude, result="applied", epoch=head.epoch, revision=head.number)
            return stored
        finally:
            if intents:
                self._service.spawn(self._record([conclude(intent) for intent in intents]))

    async def _record(self, outcomes: list[evidence.Record]) -> None:
        batch_id = f"{outcomes[0].operation}-outcome"
        await self._service.retry_outages(
            partial(evidence.append, self._service.bus, outcomes, batch_id)
        )
