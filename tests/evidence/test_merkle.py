"""The tree and its notes, against RFC 9162's own recursive definitions."""

import random
from base64 import b64decode
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from capward.mesh.log import checkpoints, merkle
from capward.mesh.log.checkpoints import BrokenLogError, Checkpoint, CheckpointSigner

LEAVES = [b"leaf %d" % number for number in range(70)]


def split(count):
    return max(2**power for power in range(20) if 2**power < count)


def root(leaves):
    if len(leaves) < 2:
        return sha256(b"\0" + leaves[0] if leaves else b"").digest()
    k = split(len(leaves))
    return sha256(b"\1" + root(leaves[:k]) + root(leaves[k:])).digest()


def path(m, leaves):
    if len(leaves) == 1:
        return []
    k = split(len(leaves))
    if m < k:
        return [*path(m, leaves[:k]), root(leaves[k:])]
    return [*path(m - k, leaves[k:]), root(leaves[:k])]


def subproof(m, leaves, complete=True):
    if m == len(leaves):
        return [] if complete else [root(leaves)]
    k = split(len(leaves))
    if m <= k:
        return [*subproof(m, leaves[:k], complete), root(leaves[k:])]
    return [*subproof(m - k, leaves[k:], complete=False), root(leaves[:k])]


def subtree(height, position):
    return root(LEAVES[position << height : position + 1 << height])


def spoilt(proof):
    yield [*proof, bytes(32)]
    for place in range(len(proof)):
        yield proof[:place] + proof[place + 1 :]
        yield [*proof[:place], bytes(32), *proof[place + 1 :]]


def test_the_known_leaf():
    known = "395aa064aa4c29f7010acfe3f25db9485bbd4b91897b6ad7ad547639252b4d56"
    tree = merkle.Frontier()
    tree.extend([b"L123456"])
    assert merkle.leaf_hash(b"L123456").hex() == tree.root().hex() == known


@pytest.mark.parametrize("seed", range(10))
def test_the_root_does_not_depend_on_how_leaves_arrive(seed):
    chance, tree = random.Random(seed), merkle.Frontier()
    while tree.size < len(LEAVES):
        filled = tree.extend(LEAVES[tree.size : tree.size + chance.randrange(20)])
        assert tree.root() == root(LEAVES[: tree.size])
        for height, first, hashes in filled:
            assert hashes == [subtree(height, first + each) for each in range(len(hashes))]
        tree = merkle.Frontier.at(subtree, tree.size)


@pytest.mark.parametrize("size", [*range(1, 20), 32, 33, 63, 70])
def test_proofs_are_the_rfcs_and_only_they_are_accepted(size):
    leaves, top = LEAVES[:size], root(LEAVES[:size])
    for index, leaf in enumerate(leaves):
        proof = merkle.inclusion(subtree, index, size)
        assert proof == path(index, leaves)
        assert merkle.includes(leaf, index, size, proof, top)
        assert not merkle.includes(leaf + b" ", index, size, proof, top)
        assert not merkle.includes(leaf, index + 1, size, proof, top)
        assert not any(merkle.includes(leaf, index, size, bad, top) for bad in spoilt(proof))

        old, before = index + 1, root(leaves[: index + 1])
        proof = merkle.consistency(subtree, old, size)
        assert proof == subproof(old, leaves)
        assert merkle.extends(old, before, size, top, proof)
        assert not merkle.extends(old, bytes(32), size, top, proof)
        assert not any(merkle.extends(old, before, size, top, bad) for bad in spoilt(proof))


def test_a_note_has_the_c2sp_form():
    signer = CheckpointSigner("secret", "example.com/log")
    note = signer.sign(7, root(LEAVES))
    origin, size, top, blank, line, end = note.split("\n")
    assert (origin, size, b64decode(top), blank, end) == (
        "example.com/log",
        "7",
        root(LEAVES),
        "",
        "",
    )
    name, key_id, public = signer.key.strip().split("+", 2)
    dash, signer, signature = line.split(" ")
    public, signature = b64decode(public), b64decode(signature)
    assert (dash, signer, name, public[0]) == ("\N{EM DASH}", origin, origin, 1)
    assert signature[:4].hex() == key_id == sha256(b"example.com/log\n" + public).hexdigest()[:8]
    body = f"{origin}\n{size}\n{top}\n".encode()
    Ed25519PublicKey.from_public_bytes(public[1:]).verify(signature[4:], body)


def test_only_an_unchanged_note_by_that_key_is_accepted():
    signer, other = CheckpointSigner("secret", "log"), CheckpointSigner("another", "log")
    note = signer.sign(7, root(LEAVES))
    cosigned = note + other.sign(7, root(LEAVES)).partition("\n\n")[2]
    assert checkpoints.checked(cosigned, signer.key) == Checkpoint("log", 7, root(LEAVES))
    edits = [note[:at] + "#" + note[at + 1 :] for at in range(len(note))]
    for wrong in (*edits, "", note.replace("\n7\n", "\n6\n"), other.sign(7, root(LEAVES))):
        with pytest.raises(BrokenLogError):
            checkpoints.checked(wrong, signer.key)
