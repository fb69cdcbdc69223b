"""The processes that `capward up` owns, and their logs.

They form a process group of their own, so Ctrl-C reaches only the supervisor, which stops
them in order. A watchdog in that group waits on a pipe from the supervisor. If the pipe closes,
the supervisor was killed, and the watchdog ends the group.
"""

import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

from capward.mesh.base.units import KIB, MIB

LOG_BYTES: Final = 5 * MIB  # per file; one older file is kept
RESTART_SECONDS: Final = (0.0, 0.1, 0.25, 0.5, 1.0, 2.0)  # the last one repeats
STEADY_SECONDS: Final = 5.0  # a process that ran this long is restarted at once
_TAIL_BYTES: Final = 8 * KIB
_WATCHDOG: Final = 'trap "" HUP INT TERM; read _; rm -f "$1"; kill -TERM 0; sleep 1; kill -KILL 0'


class Watchdog:
    """Also holds `lock` and removes `leftover`, so that the next `up` finds a clean folder."""

    def __init__(self, lock: int, leftover: Path) -> None:
        self._lock = lock
        self._leftover = leftover
        self._process = self._start(0)
        self.group = self._process.pid

    def _start(self, group: int) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "capward-watchdog", self._leftover],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            pass_fds=[self._lock],
            process_group=group,
        )

    def ensure_running(self) -> None:
        if self._process.poll() is not None:
            self.stop()
            try:
                self._process = self._start(self.group)
            except PermissionError:  # the whole group is gone
                self._process = self._start(0)
                self.group = self._process.pid

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()


class Child:
    """One server, or one replica of a service."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        directory: Path | None = None,
    ) -> None:
        self.name = name
        self.log = log
        self.failures = 0  # in a row, each soon after a start
        self._command = command
        self._environment = environment
        self._directory = directory
        self.process: subprocess.Popen[bytes] | None = None
        self._started_at = 0.0
        self._due_at = 0.0

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process else None

    @property
    def due(self) -> bool:
        return self.process is None and time.monotonic() >= self._due_at

    def start(self, group: int) -> None:
        self.log.parent.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                cwd=self._directory,
                process_group=group,
                umask=0o077,
            )
        self._started_at = time.monotonic()

    def reap(self) -> int | None:
        """The exit code, once, if the process has ended."""
        if self.process is None or (code := self.process.poll()) is None:
            return None
        now = time.monotonic()
        if now - self._started_at > STEADY_SECONDS:
            self.failures = 0
        self._due_at = now + RESTART_SECONDS[min(self.failures, len(RESTART_SECONDS) - 1)]
        self.failures += 1
        self.process = None
        return code

    def trim_log(self) -> None:
        """Copy and truncate: the process appends to the file itself, and never waits for us."""
        with suppress(OSError):
            if self.log.stat().st_size > LOG_BYTES:
                shutil.copy(self.log, self.log.with_suffix(".log.1"))
                os.truncate(self.log, 0)

    def last_error(self) -> str:
        """Why it ended, as well as its log tells."""
        try:
            with self.log.open("rb") as log:
                log.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
                line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        except OSError:
            return "it left no log"
        with suppress(msgspec.DecodeError, KeyError):
            return str(msgspec.json.decode(line, type=dict)["cause"])
        return line or "its log is empty"


def stop(children: Iterable[Child], seconds: float) -> None:
    """Ask them all to end, and kill those that have not in time."""
    processes = [child.process for child in children if child.process]
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + seconds
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
