"""Running `capward-host`, which is another program, and reading its report."""

import asyncio
import os
from collections.abc import Sequence
from subprocess import DEVNULL, PIPE
from typing import Final

import msgspec

REPORT_VERSION: Final = 1
_OURS: Final = ("CAPWARD_", "NATS_URL", "REDIS_URL")  # the host has no use for logins


class Fault(msgspec.Struct, frozen=True):
    code: str
    message: str
    id: str | None = None


class Step(msgspec.Struct, frozen=True):
    action: str
    id: str | None


class Report(msgspec.Struct, frozen=True):
    version: int
    outcome: str
    faults: list[Fault]
    changed: int = 0
    steps: list[Step] = []


class Host:
    def __init__(self, program: Sequence[str], options: Sequence[str]) -> None:
        self._program = program
        self._options = options

    async def run(self, command: str, declaration: bytes) -> Report:
        """What it prints besides its report is dropped, since systemctl may quote a file."""
        try:
            process = await asyncio.create_subprocess_exec(
                *(*self._program, command, "-", *self._options, "--json"),
                stdin=PIPE,
                stdout=PIPE,
                stderr=DEVNULL,
                env={k: v for k, v in os.environ.items() if not k.startswith(_OURS)},
            )
        except OSError as error:
            return _broken(f"{self._program[0]} cannot be run: {error.strerror}")
        printed, _ = await process.communicate(declaration)
        try:
            report = msgspec.json.decode(printed, type=Report)
        except (msgspec.DecodeError, UnicodeError):
            return _broken(f"the host ended with status {process.returncode}, and gave no report")
        if report.version != REPORT_VERSION:
            return _broken(f"the host's report has version {report.version}. Upgrade the agent.")
        return report


def _broken(message: str) -> Report:
    return Report(REPORT_VERSION, "failed", [Fault("host_failed", message)])
