import shutil
import subprocess

import pytest

from capward_host import commands, store
from capward_host.store import DurableStore, Entry
from tests.host.machine import declare, faults, file, service
from tests.support.mesh import until

DAMAGED = [("store_damaged", None)]


def test_any_damage_to_a_shut_store_is_refused(node):
    node.applied(file("f", "/f"))
    path = node.state / "store"
    sound = path.read_bytes()
    cuts = [sound[:n] for n in range(len(sound))]
    flips = [sound[:n] + bytes([sound[n] ^ 1]) + sound[n + 1 :] for n in range(len(sound))]
    for damaged in (*cuts, *flips, sound + b"x", sound + b"{}\n", b"{}"):
        path.write_bytes(damaged)
        assert faults(node.apply()) == DAMAGED
        assert path.read_bytes() == damaged
    assert faults(node.status()) == faults(node.run("plan", declare())) == DAMAGED
    path.unlink()
    assert faults(node.apply()) == DAMAGED
    path.write_bytes(sound)
    assert node.applied() == [("remove", "/f")]


def test_a_journal_may_end_in_a_torn_line_but_not_lose_a_synced_one(node):
    node.applied()
    kept = DurableStore(str(node.state))
    for name in "ab":
        kept.record(put=Entry(f"/{name}", name, "file"))
    sound = (path := node.state / "store").read_bytes()
    kept.close()
    path.write_bytes(sound + b'0123 {"put":["/c"')
    assert node.owned() == {"/a", "/b"}
    for damaged in (*(sound[:n] for n in range(len(sound))), sound.replace(b'"/a"', b'"/x"')):
        path.write_bytes(damaged)
        assert faults(node.status()) == DAMAGED


def test_an_older_serial_is_refused_with_the_other_faults(node):
    node.applied(file("f", "/f"), serial=5)
    before = node.stamps()
    assert faults(node.apply(serial=4)) == [("old_serial", None)]
    report = node.run("apply", declare(file("g", "/../g"), serial=4), identity="node-2")
    assert faults(report) == [("wrong_host", None), ("bad_path", "g"), ("old_serial", None)]
    assert (report["outcome"], node.stamps()) == ("refused", before)


def test_a_serial_that_failed_does_not_bar_the_way_back(node):
    node.applied(serial=5)
    node.apply(file("f", "/no/f"), serial=9)
    status = node.status()
    assert (status["outcome"], status["serial"], status["applied"]["serial"]) == ("failed", 9, 5)
    assert faults(status) == [("no_parent", "f")]
    node.applied(serial=5)


def test_a_store_serves_one_root(node):
    node.applied(file("f", "/f"))
    shutil.copytree(node.root, other := node.home / "other")
    report = commands.converge("apply", declare(), str(other), str(node.state))
    assert (faults(report), (other / "f").exists()) == ([("wrong_root", None)], True)


@pytest.mark.parametrize("path", ["/var/state/store.new", "/link/state/x"])
def test_nothing_may_be_declared_in_the_hosts_own_state(node, path):
    node.state = node.root / "var/state"
    (node.root / "link").symlink_to("var")
    assert faults(node.apply(file("f", path))) == [("bad_path", "f")]
    assert node.tree().keys() == {"/link"}


def test_one_apply_runs_at_a_time_and_a_killed_one_frees_the_lock(node, monkeypatch):
    monkeypatch.setattr(store, "LOCK_SECONDS", 0.05)
    (given := node.home / "node.json").write_bytes(declare(file("f", "/f"), service("app")))
    (hold := node.home / "units.hold").touch()
    with subprocess.Popen(node.command("apply", given)) as first:
        try:
            until((node.home / "units.held").exists)
            assert faults(node.apply()) == [("busy", None)]
            assert node.status()["outcome"] == "applying"
        finally:
            first.kill()
            hold.unlink()
    assert node.status()["outcome"] == "interrupted"
    assert node.applied() == [("remove", "/f")]
