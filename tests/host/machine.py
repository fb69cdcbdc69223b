"""A node in a temporary folder, and short ways to write its resources."""

import json
import os
import shlex
import stat
import subprocess
import sys
from pathlib import Path

from capward_host import commands
from tests.host import systemctl

HOST = (sys.executable, "-m", "capward_host")


def file(name, path, content="x", **more):
    return {"id": name, "type": "file", "path": path, "content": content} | more


def folder(name, path, **more):
    return {"id": name, "type": "directory", "path": path} | more


def service(name, state="running", **more):
    return {"id": name, "type": "service", "unit": f"{name}.service", "state": state} | more


def declare(*resources, **top):
    document = {"version": 1, "host": "node-1", "serial": 1, "resources": resources} | top
    return json.dumps(document).encode()


def faults(report):
    return [(fault["code"], fault["id"]) for fault in report["faults"]]


def actions(report):
    return [(step["action"], step["target"]) for step in report["steps"]]


def listing(top, describe):
    found = {}
    for parent, folders, files in os.walk(top):
        for name in folders + files:
            path = f"{parent}/{name}"
            found[path[len(str(top)) :]] = describe(path, os.lstat(path))
    return found


def _content(path, found):
    if stat.S_ISLNK(found.st_mode):
        return ("link", os.readlink(path))
    content = Path(path).read_text("latin-1") if stat.S_ISREG(found.st_mode) else None
    return (stat.S_IMODE(found.st_mode), content)


class Machine:
    def __init__(self, home):
        self.home = home.resolve()
        self.root, self.state = self.home / "root", self.home / "state"
        self.root.mkdir(parents=True)
        self.systemctl, self._units = self.home / "systemctl", self.home / "units.json"
        words = shlex.join([sys.executable, "-I", "-S", systemctl.__file__, str(self._units)])
        self.systemctl.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        self.systemctl.chmod(0o755)
        self.set_units()

    def set_units(self, **lists):
        self._units.write_text(json.dumps(systemctl.fresh() | lists))

    @property
    def units(self):
        return json.loads(self._units.read_text())

    def log(self):
        """What systemctl was told to do since the last call."""
        units = self.units
        self.set_units(**units | {"log": []})
        return units["log"]

    def run(self, command, data, identity=None):
        places = str(self.root), str(self.state)
        return commands.converge(command, data, *places, identity, str(self.systemctl))

    def apply(self, *resources, **top):
        return self.run("apply", declare(*resources, **top))

    def applied(self, *resources, **top):
        report = self.apply(*resources, **top)
        assert report["outcome"] == "applied", report
        return actions(report)

    def status(self):
        return commands.status(str(self.state))

    def owned(self):
        return {each["target"] for each in self.status()["footprint"]}

    def tree(self):
        """Each path's mode and content."""
        return listing(self.root, _content)

    def stamps(self):
        """Differs after any write to the root or the state."""
        return [
            listing(top, lambda _, found: (found.st_ino, found.st_ctime_ns))
            for top in (self.root, self.state)
        ]

    def command(self, verb, *more, host=HOST):
        words = [*host, verb, "--root", self.root, "--state", self.state, *more]
        return words if verb == "status" else [*words, "--systemctl", self.systemctl]

    def cli(self, verb, *more, input=None, host=HOST, **options):
        words = self.command(verb, *more, host=host)
        done = subprocess.run(words, input=input, capture_output=True, **options)
        return done.returncode, done.stdout.decode(), done.stderr.decode()
