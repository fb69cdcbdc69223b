import base64
import grp
import os
import pwd

import pytest

from tests.host.machine import actions, declare, faults, file, folder, service

APP = (
    folder("dir", "/app"),
    file("conf", "/app/conf", "a=1\n", mode="0640"),
    service("app", enabled=True, restart_on=["conf"]),
)


def test_applying_again_writes_nothing_and_drift_is_mended(node):
    node.applied(*APP)
    wanted = {"/app": (0o755, None), "/app/conf": (0o640, "a=1\n")}
    assert (node.tree(), node.log()) == (wanted, ["enable app.service", "start app.service"])
    before = node.stamps()
    assert (node.applied(*APP), node.stamps(), node.log()) == ([], before, [])

    conf = node.root / "app/conf"
    times = conf.stat()
    conf.write_text("a=2\n")
    os.utime(conf, ns=(times.st_atime_ns, times.st_mtime_ns))
    conf.parent.chmod(0o777)
    assert [step["detail"] for step in node.apply(*APP)["steps"]] == ["mode", "content", ""]
    assert (node.tree(), node.log()) == (wanted, ["restart app.service"])


def test_a_plan_touches_nothing(node):
    planned = node.run("plan", declare(*APP))
    assert (node.tree(), node.state.exists(), node.log()) == ({}, False, [])
    assert (planned["outcome"], actions(planned)) == ("planned", node.applied(*APP))


def test_a_wrong_order_fails_at_its_step_and_stops(node):
    report = node.apply(file("a", "/a"), APP[1], APP[0])
    assert (report["outcome"], faults(report)) == ("failed", [("no_parent", "conf")])
    assert node.tree().keys() == node.owned() == {"/a"}
    assert faults(node.apply(APP[0], APP[2], APP[1])) == [("wrong_order", "app")]
    assert node.log() == []


def test_removal_goes_backwards(node):
    node.applied(APP[0], APP[1], file("z", "/z"), file("b", "/b"), APP[2])
    gone = [("remove", path) for path in ("/b", "/z", "/app/conf", "/app")]
    assert node.applied() == [("stop", "app.service"), ("disable", "app.service"), *gone]
    assert (node.tree(), node.owned()) == ({}, set())


def test_a_failed_move_keeps_the_order_of_removal(node):
    node.applied(file("a", "/a"), file("b", "/b"))
    node.apply(file("a", "/no/a"), file("b", "/no/b"))
    assert node.applied() == [("remove", "/b"), ("remove", "/a")]


def test_a_directory_declared_after_its_file_still_goes(node):
    node.applied(APP[0], APP[1])
    node.applied(APP[1], APP[0])
    assert node.applied() == [("remove", "/app/conf"), ("remove", "/app")]


def test_a_file_that_was_there_is_a_conflict_even_if_it_is_the_same(node):
    (node.root / "conf").write_text("x")
    before = node.tree()
    assert faults(node.apply(file("conf", "/conf", "x"))) == [("conflict", "conf")]
    assert faults(node.apply(folder("conf", "/conf"))) == [("conflict", "conf")]
    assert (node.applied(), node.tree()) == ([], before)


def test_a_directory_that_was_there_is_never_changed_or_removed(node):
    (node.root / "app").mkdir(0o700)
    assert node.applied(APP[0], APP[1]) == [("leave", "/app"), ("create", "/app/conf")]
    node.applied()
    assert node.tree() == {"/app": (0o700, None)}


def test_a_directory_with_a_foreign_file_stays_until_it_is_empty(node):
    node.applied(APP[0], APP[1])
    (node.root / "app/theirs").write_text("data")
    kept = node.apply()["steps"][-1]
    assert (kept["action"], kept["id"], kept["detail"]) == ("keep", "dir", "it holds 'theirs'")
    assert faults(node.apply(file("dir", "/app"))) == [("conflict", "dir")]
    (node.root / "app/theirs").unlink()
    assert node.applied() == [("remove", "/app")]


def test_a_file_put_in_a_directory_as_it_is_removed_is_kept(node, monkeypatch):
    node.applied(APP[0])
    rename = os.rename

    def late(source, *args, **named):
        if source == b"app":
            (node.root / "app/theirs").write_text("data")
        rename(source, *args, **named)

    monkeypatch.setattr(os, "rename", late)
    assert node.applied() == [("keep", "/app")]
    assert (node.tree().keys(), node.owned()) == ({"/app", "/app/theirs"}, {"/app"})


def test_a_file_that_appears_during_the_step_is_not_overwritten(node, monkeypatch):
    link = os.link

    def late(*args, **named):
        (node.root / "conf").write_text("theirs")
        link(*args, **named)

    monkeypatch.setattr(os, "link", late)
    assert faults(node.apply(file("conf", "/conf"))) == [("conflict", "conf")]
    assert ([text for _, text in node.tree().values()], node.owned()) == (["theirs"], set())


def test_a_resource_moves_and_a_failed_move_loses_nothing(node):
    node.applied(APP[0], APP[1])
    (node.root / "taken").write_text("theirs")
    assert faults(node.apply(file("conf", "/taken"))) == [("conflict", "conf")]
    assert node.tree()["/app/conf"] == (0o640, "a=1\n")
    assert node.applied(folder("dir", "/new"), file("conf", "/new/conf")) == [
        ("move", "/new"),
        ("move", "/new/conf"),
        ("remove", "/app/conf"),
        ("remove", "/app"),
    ]


def test_ids_may_swap_or_change_without_a_rewrite(node):
    node.applied(file("a", "/a"), file("b", "/b"))
    assert node.applied(file("b", "/a"), file("c", "/b")) == []
    assert [each["id"] for each in node.status()["footprint"]] == ["b", "c"]


@pytest.mark.parametrize("relative", [True, False])
def test_no_link_is_followed_out_of_the_root(node, relative):
    (outside := node.home / "root-2").mkdir()
    (outside / "conf").write_text("theirs")
    node.applied(APP[0], APP[1], file("top", "/top"))
    (node.root / "app").rename(node.home / "away")
    (node.root / "app").symlink_to("../root-2" if relative else outside)
    (node.root / "top").unlink()
    (node.root / "top").symlink_to(outside / "conf")
    assert faults(node.apply(file("top", "/top"))) == [("conflict", "top")]
    assert faults(node.apply(file("new", "/app/new"))) == [("unsafe_link", "new")]
    assert faults(node.apply(APP[0])) == [("unsafe_link", "dir")]
    node.applied()
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"conf": "theirs"}
    assert node.tree().keys() == {"/app", "/top"}


def test_a_link_within_the_root_is_followed_but_hands_over_nothing(node):
    for name in ("usr", "other"):
        (node.root / name).mkdir()
    (node.root / "other/f").write_text("theirs")
    (link := node.root / "lib").symlink_to("usr")
    node.applied(folder("lib", "/lib"), file("f", "/lib/f"))
    assert node.applied(file("f", "/usr/f")) == []
    assert faults(node.apply(file("f", "/usr/f"), file("g", "/lib/f"))) == [("conflict", "g")]
    link.unlink()
    link.symlink_to(node.root / "other")
    assert faults(node.apply(file("f", "/lib/f"))) == [("conflict", "f")]
    assert node.applied() == [("remove", "/usr/f")]
    assert (node.root / "other/f").read_text() == "theirs"


def test_a_loop_and_another_users_link_fail(node, monkeypatch):
    (node.root / "loop").symlink_to("loop")
    assert faults(node.apply(file("f", "/loop/f"))) == [("unsafe_link", "f")]
    (node.root / "here").symlink_to(".")
    if os.geteuid() == 0:
        os.lchown(node.root / "here", 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert faults(node.apply(file("f", "/here/f"))) == [("unsafe_link", "f")]


def test_a_hard_link_to_an_own_file_is_not_written_through(node):
    node.applied(file("f", "/f", "old"))
    os.link(node.root / "f", node.root / "theirs")
    node.applied(file("f", "/f", "new", mode="0600"))
    assert node.tree() == {"/f": (0o600, "new"), "/theirs": (0o644, "old")}


def test_bytes_owners_and_set_id_bits(node):
    user = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
    group = user.pw_gid if os.geteuid() == 0 else os.getegid()
    blob = {"id": "b", "type": "file", "path": "/é", "mode": "4750", "owner": user.pw_name}
    blob["content_base64"] = base64.b64encode(bytes(range(256))).decode()
    node.applied(blob | {"group": grp.getgrgid(group).gr_name})
    found = (node.root / "é").stat()
    assert (found.st_mode & 0o7777, found.st_uid, found.st_gid) == (0o4750, user.pw_uid, group)
    assert (node.root / "é").read_bytes() == bytes(range(256))
    assert node.applied(blob | {"group": group}) == []
    assert faults(node.apply(blob | {"owner": "no-such-user"})) == [("unknown_owner", "b")]


def test_a_dropped_service_is_left_as_it_was_found(node):
    node.set_units(running=["a.service", "b.service"], enabled=["a.service"], static=["c.service"])
    node.applied(*(service(name, enabled=True) for name in "abc"))
    assert node.log() == ["enable b.service", "start c.service"]
    node.applied()
    assert node.log() == ["stop c.service", "disable b.service"]


def test_a_service_that_did_not_start_is_not_the_hosts(node):
    node.set_units(broken=["app.service"])
    assert faults(node.apply(service("app"), file("f", "/f"))) == [("service_failed", "app")]
    node.set_units(running=["app.service"])
    assert (node.applied(), node.log()) == ([], [])


def test_a_failed_restart_is_still_owed(node):
    node.applied(*APP)
    changed = APP[0], APP[1] | {"content": "a=2"}, APP[2]
    node.set_units(**node.units | {"broken": ["app.service"]})
    assert faults(node.apply(*changed)) == [("service_failed", "app")]
    assert node.status()["restarts_owed"] == ["app.service"]
    node.set_units(**node.units | {"broken": []})
    assert node.applied(*changed) == [("restart", "app.service")]
    assert node.applied(*changed) == []


def test_a_changed_unit_file_is_reloaded_before_the_service_is_touched(node):
    (node.root / "etc/systemd/system").mkdir(parents=True)
    unit, app = file("u", "/etc/systemd/system/app.service"), service("app", restart_on=["u"])
    for wanted in ((unit, app), (unit | {"content": "2"}, app), (app | {"restart_on": []},), ()):
        node.applied(*wanted)
    verbs = [line.split()[0] for line in node.log()]
    assert verbs == ["daemon-reload", "start", "daemon-reload", "restart", "daemon-reload", "stop"]
