"""The Merkle tree of RFC 9162, with SHA-256: growing it, and making and checking its proofs."""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Final

EMPTY_ROOT: Final = sha256().digest()

# The hash of a full subtree, by its height and its position among those of that height.
Subtrees = Callable[[int, int], bytes]


def leaf_hash(leaf: bytes) -> bytes:
    return sha256(b"\x00" + leaf).digest()


def _parent(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


class Frontier:
    """All that a tree needs in order to grow: its largest full subtrees, by height."""

    def __init__(self) -> None:
        self.size = 0
        self._peaks: dict[int, bytes] = {}

    @classmethod
    def at(cls, subtrees: Subtrees, size: int, start: int = 0) -> "Frontier":
        """The tree of `size` leaves from `start`, which must be a node's first leaf."""
        found = cls()
        found.size = size
        for height in range(size.bit_length()):
            if size >> height & 1:
                found._peaks[height] = subtrees(height, ((start + size) >> height) - 1)
        return found

    def extend(self, leaves: Iterable[bytes]) -> list[tuple[int, int, list[bytes]]]:
        """Return the subtrees that became full: for each height, the first position and hashes."""
        hashes = [sha256(b"\x00" + leaf).digest() for leaf in leaves]
        position, height, filled = self.size, 0, []
        self.size += len(hashes)
        while hashes:
            filled.append((height, position, hashes))
            row = [self._peaks.pop(height), *hashes] if position & 1 else hashes
            if len(row) & 1:
                self._peaks[height] = row[-1]
            pairs = zip(row[::2], row[1::2], strict=False)
            hashes = [sha256(b"\x01" + left + right).digest() for left, right in pairs]
            position, height = position >> 1, height + 1
        return filled

    def root(self) -> bytes:
        found = b""
        for _, peak in sorted(self._peaks.items()):
            found = _parent(peak, found) if found else peak
        return found or EMPTY_ROOT


def _siblings(last: int, size: int, *, whole: bool) -> tuple[int, list[tuple[int, int]]]:
    """Walk from the root towards the leaf `last`, and name what is passed, lowest first.

    With `whole`, stop at the first node that ends with that leaf. Also returns where the node
    that was reached starts.
    """
    start, end, passed = 0, size, []
    while end - start > 1 and not (whole and end == last + 1):
        middle = start + (1 << (end - start - 1).bit_length() - 1)
        if last < middle:
            passed.append((middle, end))
            end = middle
        else:
            passed.append((start, middle))
            start = middle
    return start, passed[::-1]


def _hashes(subtrees: Subtrees, spans: Iterable[tuple[int, int]]) -> list[bytes]:
    return [Frontier.at(subtrees, end - start, start).root() for start, end in spans]


def inclusion(subtrees: Subtrees, index: int, size: int) -> list[bytes]:
    return _hashes(subtrees, _siblings(index, size, whole=False)[1])


def consistency(subtrees: Subtrees, old: int, size: int) -> list[bytes]:
    if not old:
        return []
    start, passed = _siblings(old - 1, size, whole=True)
    return _hashes(subtrees, [(start, old), *passed] if start else passed)


def includes(leaf: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes) -> bool:
    _, passed = _siblings(index, size, whole=False)
    if not 0 <= index < size or len(proof) != len(passed):
        return False
    found = leaf_hash(leaf)
    for (start, _), sibling in zip(passed, proof, strict=True):
        found = _parent(found, sibling) if start > index else _parent(sibling, found)
    return found == root


def extends(old: int, old_root: bytes, size: int, root: bytes, proof: Sequence[bytes]) -> bool:
    if not 0 < old <= size:
        return not old and not proof and old_root == EMPTY_ROOT
    start, passed = _siblings(old - 1, size, whole=True)
    if len(proof) != len(passed) + bool(start):
        return False
    before, *others = proof if start else [old_root, *proof]
    after = before
    for (first, _), sibling in zip(passed, others, strict=True):
        if first >= old:
            after = _parent(after, sibling)
        else:
            before, after = _parent(sibling, before), _parent(sibling, after)
    return (before, after) == (old_root, root)
