"""Services, through `systemctl`: the only program that the host runs."""

import subprocess
from typing import Final

from capward_host.faults import Code, StepError

RELOAD: Final = "daemon-reload"
TIMEOUT_SECONDS: Final = 300  # systemd's own default is 90 s to stop and 90 s to start

_BUSY: Final = ("activating", "reloading", "refreshing")
_IDLE: Final = ("inactive", "failed", "deactivating", "maintenance", "unknown")
_IDLE_CODES: Final = (3, 4)  # not active; no such unit
_FIXED: Final = ("static", "indirect", "generated", "transient", "alias")


def reads(path: str) -> bool:
    """Whether systemd must reload to see a change at this path."""
    return "/systemd/system/" in path


class Systemctl:
    def __init__(self, program: str) -> None:
        self._program = program

    def run(self, *words: str) -> "subprocess.CompletedProcess[str]":
        try:
            return subprocess.run(
                [self._program, *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=TIMEOUT_SECONDS,
            )
        except OSError as error:
            cause = f"{self._program} cannot be run: {error.strerror}"
        except subprocess.TimeoutExpired:
            cause = f"`systemctl {' '.join(words)}` took more than {TIMEOUT_SECONDS} s"
        raise StepError(Code.SERVICE_FAILED, cause)

    def is_running(self, unit: str) -> bool:
        done = self.run("is-active", unit)
        if done.returncode == 0 or done.stdout.strip() in _BUSY:
            return True
        if done.returncode in _IDLE_CODES or done.stdout.strip() in _IDLE:
            return False
        raise _failure(done)

    def is_enabled(self, unit: str) -> bool | None:
        """None for a unit that can be neither enabled nor disabled."""
        done = self.run("is-enabled", unit)
        if done.returncode < 0:
            raise _failure(done)
        return None if done.stdout.strip() in _FIXED else done.returncode == 0

    def do(self, *words: str) -> None:
        if (done := self.run(*words)).returncode:
            raise _failure(done)


class DryRunSystemctl(Systemctl):
    """Queries units, but changes none."""

    def do(self, *words: str) -> None:
        """A dry run need not remember it, since no later step asks about the same unit."""


def _failure(done: "subprocess.CompletedProcess[str]") -> StepError:
    message = f"`systemctl {' '.join(done.args[1:])}` exited with {done.returncode}"
    return StepError(Code.SERVICE_FAILED, message, done.stderr[:2000])
