"""Generated sequences of declarations among foreign files, cut off at every call that writes.

The oracle is independent of the store: the test knows which paths it made itself, so every other
path under the root is the host's. CAPWARD_TEST_SEEDS=N tries more sequences.
"""

import copy
import errno
import json
import os
import random
import resource
import shutil
import signal
import stat
import subprocess
from contextlib import contextmanager, suppress
from posixpath import dirname

import pytest

from capward_host.systemd import Systemctl
from tests.host import systemctl
from tests.host.machine import Machine, actions, declare, faults, file, folder, service
from tests.support.mesh import until

SEEDS = range(int(os.environ.get("CAPWARD_TEST_SEEDS", 2)))
WRITING = ("open", "write", "pwrite", "fsync", "mkdir", "rename", "link", "fchmod")
DELETING = ("unlink", "rmdir")
PATHS = ("/a", "/a/a", "/a/a/a", "/a/b", "/b", "/b/a", "/etc/a", "/etc/a/b", "/etc/b")


class Killed(BaseException):
    pass


class World(Machine):
    """With systemctl in this process, and calls that can be made to fail."""

    def __init__(self, home, monkeypatch):
        super().__init__(home)
        self.foreign, self.services = {}, systemctl.fresh()
        self.services["running"].append("theirs.service")
        self.loaded = {}  # what each unit saw when it last started
        self._trouble, self.calls = None, 0
        (self.root / "etc").mkdir(0o751)
        self.foreign = self.tree()
        self.intrude("/etc/passwd")
        monkeypatch.setattr(Systemctl, "run", lambda _, *words: self._systemctl(*words))
        monkeypatch.setattr(os, "fsync", lambda _: None)  # a kill cannot tell; see the last test
        for name in WRITING + DELETING:
            monkeypatch.setattr(os, name, self._guarded(name, getattr(os, name)))

    def _guarded(self, name, real):
        def call(*args, **named):
            if self._trouble and (name != "open" or args[1] & os.O_CREAT):
                self._step(name, lambda: real(args[0], args[1][: len(args[1]) // 2]))
            return real(*args, **named)

        return call

    def _step(self, name, half=None):
        kind, at = self._trouble
        self.calls += 1
        if self.calls < at or (kind == "hiccup" and self.calls > at):
            return
        if self.calls == at and name == "write":
            half()
        if kind == "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "kill":
            raise Killed
        if name != "systemctl" and (kind == "hiccup" or name in WRITING):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _systemctl(self, *words):
        if self._trouble:
            self._step("systemctl")
        code, said = systemctl.answer(self.services, *words)
        if words[0] in ("start", "restart"):
            self.loaded[words[1]] = self.tree()
        return subprocess.CompletedProcess(["systemctl", *words], code, said, "")

    @contextmanager
    def trouble(self, kind, at):
        self._trouble, self.calls = (kind, at), 0
        try:
            with suppress(Killed):
                yield
        finally:
            self._trouble = None

    def intrude(self, path, as_folder=False):
        """Someone else takes a path, if it is free."""
        real = self.root / path[1:]
        if real.parent.is_dir() and not real.exists():
            real.mkdir(0o711) if as_folder else real.write_text("theirs")
            self.foreign[path] = self.tree()[path]

    def save(self):
        kept = self.home / "kept"
        shutil.rmtree(kept, ignore_errors=True)
        for each in (self.root, self.state):
            if each.exists():
                shutil.copytree(each, kept / each.name)
        self._kept = copy.deepcopy((self.foreign, self.services, self.loaded))

    def restore(self):
        for each in (self.root, self.state):
            shutil.rmtree(each, ignore_errors=True)
            if (self.home / "kept" / each.name).exists():
                shutil.copytree(self.home / "kept" / each.name, each)
        self.foreign, self.services, self.loaded = copy.deepcopy(self._kept)

    def check_exact(self, scratch_allowed=False):
        tree = self.tree()
        assert {path: tree.get(path) for path in self.foreign} == self.foreign
        assert "theirs.service" in self.services["running"]
        made = {path for path in tree if not (scratch_allowed and "/.capward-" in path)}
        assert {each for each in self.owned() if each[0] == "/"} == made - self.foreign.keys()
        for _, content in (tree[path] for path in made - self.foreign.keys()):
            assert content is None or content.endswith("end")  # never half a file

    def check_converged(self, resources):
        tree, paths = self.tree(), {each["path"]: each for each in resources if "path" in each}
        for path, each in paths.items():
            if each["type"] == "file" or path not in self.foreign:
                assert path not in self.foreign
                assert tree[path] == (int(each["mode"], 8), each.get("content"))
        needed = paths.keys() | self.foreign.keys()
        for path in tree.keys() - needed:
            assert any(other.startswith(f"{path}/") for other in needed)
        units = [each for each in resources if "unit" in each]
        running = {each["unit"] for each in units if each["state"] == "running"}
        assert set(self.services["running"]) == running | {"theirs.service"}
        assert set(self.services["enabled"]) == {each["unit"] for each in units if each["enabled"]}

    def converge(self, resources):
        planned = self.run("plan", declare(*resources))
        report = self.apply(*resources)
        assert (actions(report), faults(report)) == (actions(planned), faults(planned))
        self.check_exact()
        if report["outcome"] == "applied":
            self.check_converged(resources)
        else:  # only for a cause that the test made
            ((code, name),) = faults(report)
            path = next(each["path"] for each in resources if each["id"] == name)
            if code == "conflict":
                under = [each.get("path", "") for each in resources]  # nothing fits under a file
                assert path in self.foreign or any(
                    each.startswith(f"{path}/") and each in self.tree()
                    for each in (*self.foreign, *under)
                )
            else:
                assert code == "no_parent"
                assert not (self.root / path[1:]).parent.is_dir()
        return report


def generate(rng):
    """Ids, paths and types are drawn apart, so things move, swap and change type."""
    resources, folders, names = [], {"/", "/etc"}, rng.sample("pqrstuvwxyz", 11)
    if rng.random() < 0.5:
        resources.append(folder("etc", "/etc", mode="0700"))
    for path in PATHS:
        if rng.random() < (0.6 if dirname(path) in folders else 0.03):
            if rng.random() < 0.5:
                folders.add(path)
                resources.append(folder(names.pop(), path, mode=rng.choice(("0755", "0750"))))
            else:
                content, mode = f"{rng.randrange(2)} end", rng.choice(("0644", "0600"))
                resources.append(file(names.pop(), path, content, mode=mode))
    files = [each["id"] for each in resources if each["type"] == "file"]
    for name in ("one", "theirs"):
        if rng.random() < 0.7:
            state = "running" if name == "theirs" or rng.random() < 0.8 else "stopped"
            resources.append(service(name, state, enabled=rng.random() < 0.5, restart_on=files))
    return resources


def cut_off(world, kind, at, resources):
    if kind != "sigkill":
        with world.trouble(kind, at):
            report = world.apply(*resources)
            assert report["outcome"] != "refused", report
        return
    if (child := os.fork()) == 0:
        try:
            with world.trouble(kind, at):
                world.apply(*resources)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize("kind", ["kill", "full", "hiccup"])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.heavy
def test_an_apply_cut_off_at_any_call_converges(tmp_path, monkeypatch, seed, kind):
    """A full disk fails every write from then on; a hiccup fails one call."""
    rng, world = random.Random(f"{seed} {kind}"), World(tmp_path, monkeypatch)
    for resources in (generate(rng), generate(rng), []):
        world.save()
        with world.trouble(kind, 10**9):
            world.apply(*resources)
        whole, restarted = (world.tree(), world.owned()), world.services["log"]
        for at in range(1, world.calls + 1):
            world.restore()
            cut_off(world, kind, at, resources)
            world.check_exact(scratch_allowed=True)
            if rng.random() < 0.3:
                cut_off(world, rng.choice(("kill", "full")), rng.randint(1, 12), resources)
            if rng.random() < 0.5:
                world.converge(resources)
                assert (world.tree(), world.owned()) == whole
                assert set(restarted) <= set(world.services["log"])
            else:
                for path in PATHS:
                    if rng.random() < 0.5:
                        world.intrude(path, as_folder=rng.random() < 0.4)
                world.converge(rng.choice((resources, generate(rng), [])))
        world.restore()
        world.converge(resources)
        world.services["log"].clear()
        world.intrude(rng.choice(PATHS))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.heavy
def test_a_long_life_of_drift_intruders_and_kills(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    for life in range(10):
        with monkeypatch.context() as patches:
            world = World(tmp_path / str(life), patches)
            for _ in range(10):
                if rng.random() < 0.5:
                    cut_off(world, rng.choice(("kill", "full")), rng.randint(1, 90), generate(rng))
                if rng.random() < 0.3:
                    world.intrude(rng.choice(PATHS), as_folder=rng.random() < 0.5)
                if world.converge(resources := generate(rng))["faults"]:
                    continue
                before = world.stamps()
                assert world.apply(*resources)["changed"] == 0
                assert world.stamps() == before
                for path in sorted(each for each in world.owned() if each[0] == "/"):
                    if (real := world.root / path[1:]).is_file() and rng.random() < 0.3:
                        real.unlink() if rng.random() < 0.5 else real.write_text("drift end")
                assert not world.converge(resources)["faults"]
            assert not world.converge([])["faults"]


@pytest.mark.parametrize("kind", ["kill", "full"])
def test_a_restart_is_never_lost(tmp_path, monkeypatch, kind):
    world, app = World(tmp_path, monkeypatch), service("app", restart_on=["conf"])
    world.applied(file("conf", "/conf", "old"), app)
    world.save()
    wanted = file("conf", "/conf", "new"), app
    with world.trouble(kind, 10**9):
        world.apply(*wanted)
    for at in range(1, world.calls + 1):
        world.restore()
        cut_off(world, kind, at, wanted)
        world.applied(*wanted)
        assert world.loaded["app.service"]["/conf"] == (0o644, "new")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.heavy
def test_sigkill_at_every_call_then_an_intruder(tmp_path, monkeypatch):
    world, mode = World(tmp_path, monkeypatch), {"mode": "0700"}
    world.converge([folder("d", "/a", **mode), file("f", "/a/a", "1 end", **mode)])
    wanted = [folder("d", "/b", **mode), file("f", "/b/a", "2 end", **mode)]
    world.save()
    with world.trouble("kill", 10**9):
        world.apply(*wanted)
    for at in range(1, world.calls + 1):
        world.restore()
        cut_off(world, "sigkill", at, wanted)
        world.intrude("/a/a")
        world.intrude("/b/a")
        assert bool(world.converge(wanted)["faults"]) == ("/b/a" in world.foreign)
        world.converge([])


@pytest.mark.heavy
def test_the_command_survives_sigkill_from_outside(node):
    wanted = [file(f"f{n}", f"/f{n}", f"{n}" * 100) for n in range(150)]
    (given := node.home / "node.json").write_bytes(declare(*wanted))
    for enough in (1, 20, 40):
        with subprocess.Popen(node.command("apply", given), stdout=subprocess.DEVNULL) as host:
            until(lambda: len(os.listdir(node.root)) >= enough)  # noqa: B023
            host.kill()
        assert node.owned() == {path for path in node.tree() if path.startswith("/f")}
    assert node.cli("apply", given)[0] == 0
    assert node.tree() == {each["path"]: (0o644, each["content"]) for each in wanted}
    node.applied()
    assert node.tree() == {}


def test_a_write_that_the_kernel_refuses_leaves_the_old_file(node):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    node.applied(file("conf", "/conf", "old"))
    large = declare(file("conf", "/conf", "x" * 9000))
    code, out, _ = node.cli("apply", "-", "--json", input=large, preexec_fn=limit)
    assert (code, faults(json.loads(out))) == (1, [("io_error", "conf")])
    assert node.tree() == {"/conf": (0o644, "old")}


def test_what_a_power_cut_needs_is_synced_first(node, monkeypatch):
    """Before a name changes in the root: the intent, and the data. Before the verdict: the name."""
    unsynced, seen, real = set(), set(), {name: getattr(os, name) for name in WRITING + DELETING}

    def in_store(handle):
        return os.fstat(handle).st_ino in {path.stat().st_ino for path in node.state.iterdir()}

    def spy(name):
        def call(*args, **named):
            parent = named.get("dir_fd") or named.get("dst_dir_fd")
            if name == "write":
                assert not in_store(args[0]) or b'"publish"' in bytes(args[1]) or not folders()
                unsynced.add(("file", os.fstat(args[0]).st_ino))
            elif name == "fsync":
                found = os.fstat(args[0])
                unsynced.discard(("dir" if stat.S_ISDIR(found.st_mode) else "file", found.st_ino))
            elif parent and (name != "open" or args[1] & os.O_CREAT):
                assert unsynced == folders()
                unsynced.add(("dir", os.fstat(parent).st_ino))
                seen.add(name)
            return real[name](*args, **named)

        return call

    def folders():
        return {each for each in unsynced if each[0] == "dir"}

    for name in real:
        monkeypatch.setattr(os, name, spy(name))
    node.applied(folder("d", "/d"), file("f", "/d/f", "1"))
    unsynced.clear()  # the journal's last line, which the new snapshot replaced
    node.applied(folder("d", "/d"), file("f", "/d/f", "2"))
    unsynced.clear()
    node.applied()
    assert seen == {"open", "mkdir", "rename", "link", "unlink", "rmdir"}
