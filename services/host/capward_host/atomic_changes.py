"""File changes that keep the store correct, wherever a crash interrupts them.

An intent alone cannot say who owns a path: after a crash, the file there may be the host's or
another program's. So each change goes through a scratch name, which shows how far it got.

    phase     it happened if                                 and then
    PUBLISH   the place has the inode made under scratch     the entry is the host's
    WITHDRAW  the scratch name exists                        the entry is gone
    SCRATCH   (nothing is in doubt)                          the scratch name is deleted

`finish_pending` reads that evidence. It ends every change, in the same run or in the next.
"""

import os
from collections.abc import Sequence
from posixpath import dirname, join
from typing import Final

from capward_host.declaration import DIRECTORY
from capward_host.store import Entry, Intent, Store
from capward_host.tree import Access, Tree

SCRATCH: Final = "scratch"
PUBLISH: Final = "publish"
WITHDRAW: Final = "withdraw"


class AtomicChanges:
    def __init__(self, tree: Tree, store: Store) -> None:
        self._tree = tree
        self._store = store

    def _record_intent(self, phase: str, entry: Entry, owes: Sequence[str]) -> Intent:
        scratch = join(dirname(entry.place), f".capward-{os.urandom(12).hex()}.tmp")
        self._store.record(intent=(intent := Intent(phase, entry, scratch, list(owes))))
        return intent

    def write(
        self, entry: Entry, content: bytes, access: Access, owes: Sequence[str], *, replace: bool
    ) -> None:
        intent = self._record_intent(SCRATCH, entry, owes)
        inode = self._tree.make(intent.scratch, entry.type, content, access)
        # A record that fails may still be on disk, so `finish_pending` must assume that it is.
        self._store.state.intent = intent = intent._replace(phase=PUBLISH, inode=inode)
        self._store.record(intent=intent)
        if replace:
            self._tree.rename(intent.scratch, entry.place)
        else:
            self._tree.publish(intent.scratch, entry.place, entry.type)
        self.finish_pending()

    def remove(self, entry: Entry, owes: Sequence[str]) -> None:
        self._tree.rename(entry.place, self._record_intent(WITHDRAW, entry, owes).scratch)
        self.finish_pending()

    def finish_pending(self) -> None:
        tree, store = self._tree, self._store
        if (intent := store.state.intent) is None:
            return
        entry, left = intent.entry, tree.look(intent.scratch)
        found = tree.look(entry.place) if intent.phase == PUBLISH else None
        published = found is not None and (found.type, found.inode) == (entry.type, intent.inode)
        # Store the result before deleting the scratch name, whose inode could then be reused.
        if intent.phase == WITHDRAW and left:
            tree.sync(entry.place)
            store.record(drop=entry.place, owe=intent.owes, intent=intent._replace(phase=SCRATCH))
        elif intent.phase == PUBLISH and not published:
            store.record(intent=intent._replace(phase=SCRATCH))
        if left and left.type == DIRECTORY and tree.names(intent.scratch):
            tree.publish(intent.scratch, entry.place, DIRECTORY)  # filled as it was withdrawn
            store.record(put=entry)
        elif left:
            tree.delete(intent.scratch, left.type)
        tree.sync(entry.place)
        verdict = {"put": entry, "owe": intent.owes} if published else {}
        store.record(sync=False, intent=None, **verdict)
