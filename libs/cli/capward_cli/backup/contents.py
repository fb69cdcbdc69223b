"""What a backup holds, and whether the parts belong together."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Final

import msgspec

from capward.mesh.log import checkpoints, merkle
from capward.mesh.log.checkpoints import BrokenLogError, CheckpointSigner
from capward_cli.backup import bundle
from capward_cli.backup.bundle import Bundle, DamagedError
from capward_cli.local.folder import State, decode_state
from capward_evidence.index import Batch
from capward_registry.store import storage, stored_keys

HASHED_AT_ONCE: Final = 10_000
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


def signer_of(state: State, key: str) -> CheckpointSigner:
    return CheckpointSigner(state.evidence_key, key.partition("+")[0])


def signs(state: State, key: str) -> bool:
    return signer_of(state, key).key == key


class Contents:
    def __init__(self, source: Bundle) -> None:
        self.bundle = source
        self.state_text = source.whole(bundle.STATE)
        self.state = decode_state(self.state_text, Path(f"the backup's {bundle.STATE}"))
        self.key = source.whole(bundle.KEY).decode(errors="replace")
        note = source.whole(bundle.CHECKPOINT).decode(errors="replace")
        try:
            self.signed = checkpoints.checked(note, self.key)
        except BrokenLogError as error:
            raise DamagedError(str(error)) from None

    def entries(self) -> Iterator[stored_keys.Entry]:
        return self.bundle.values(bundle.REGISTRY, stored_keys.Entry)

    def batches(self) -> Iterator[Batch]:
        leaves = self.bundle.lines(bundle.RECORDS)
        for batch_id, size in self.bundle.values(bundle.BATCHES, tuple[str, _Count]):
            yield Batch(batch_id, list(islice(leaves, size)))

    def check(self) -> dict[str, Any]:
        """A summary without secrets. Raise DamagedError, or SetupError for another format."""
        if not signs(self.state, self.key):
            raise DamagedError("its log was not signed with its secrets")
        keys, head = 0, None
        for entry in self.entries():
            keys += 1
            if entry.key == storage.HEAD_KEY.encode():
                head = storage.parse_head(entry.values[0])
        if head is None:
            raise DamagedError("it holds no registry")
        tree, leaves = merkle.Frontier(), self.bundle.lines(bundle.RECORDS)
        while some := list(islice(leaves, HASHED_AT_ONCE)):
            tree.extend(some)
        batched = sum(size for _, size in self.bundle.values(bundle.BATCHES, tuple[str, _Count]))
        if (tree.size, batched, tree.root()) != (self.signed.size, tree.size, self.signed.root):
            raise DamagedError("its records are not those that its checkpoint signs")
        return {
            "taken": self.bundle.manifest.taken,
            "release": self.bundle.manifest.release,
            "registry_keys": keys,
            "revision": head.number,
            "origin": self.signed.origin,
            "records": self.signed.size,
        }
