"""`capward up` as a subprocess, for the demo, the benchmark and tests."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from capward.client import Client
from capward.errors import UnavailableError
from capward.mesh.connect import connection_file
from capward.mesh.connect.connection_file import ConnectionFile
from capward_cli.api import Api
from capward_registry.settings import SeedFlags

CAPWARD: Final = (sys.executable, "-P", "-c", "from capward_cli.main import main; main()")
STOP_SECONDS: Final = 20.0
OUTPUT_FILE: Final = "up.out"


@dataclass(frozen=True)
class Mesh:
    folder: Path
    logins: ConnectionFile
    api: Api  # with the admin key

    def client(self, **options: Any) -> Client:
        return Client(self.logins.nats["publisher"], self.logins.redis["publisher"], **options)


@contextmanager
def temporary_mesh(*up_args: str, env: Mapping[str, str] | None = None) -> Iterator[Mesh]:
    """A ready mesh on free ports, removed with its data on exit. `env` adds variables."""
    with (
        tempfile.TemporaryDirectory(prefix="capward-") as name,
        mesh_in(Path(name), *up_args, env=env) as mesh,
    ):
        yield mesh


@contextmanager
def mesh_in(folder: Path, *up_args: str, env: Mapping[str, str] | None = None) -> Iterator[Mesh]:
    """The same in a folder that stays."""
    process = start(folder, up_args, own_environment(env), folder / OUTPUT_FILE)
    try:
        logins = connection_file.read(folder)
        with Api(logins.api_url, logins.api_key) as api:
            yield Mesh(folder, logins, api)
    finally:
        stop(process)


def own_environment(extra: Mapping[str, object] | None = None) -> dict[str, str]:
    """Ours, less anything that could point at or tune somebody's own mesh."""
    foreign = ("CAPWARD_", "NATS_URL", "REDIS_URL", *map(str.upper, SeedFlags.__struct_fields__))
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return kept | {name: str(value) for name, value in (extra or {}).items()}


def start(
    directory: Path,
    up_args: Sequence[str],
    environment: Mapping[str, str],
    output: Path,
    capward: Sequence[str] = CAPWARD,
) -> "subprocess.Popen[bytes]":
    """Return once the mesh is ready. It stops by itself if this process dies."""
    command = [*capward, "up", "--dir", str(directory), "--port", "0", "--tied", *up_args]
    stale = _published(directory)
    with output.open("ab") as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
        )
    try:
        while _published(directory) in (None, stale):  # `up` has its own time limit
            if process.poll() is not None:
                printed = output.read_text(errors="replace").strip()
                raise UnavailableError(
                    f"`capward up` ended with code {process.returncode}: {printed}"
                )
            time.sleep(0.02)
    except BaseException:
        stop(process)
        raise
    return process


def stop(process: "subprocess.Popen[bytes]") -> int:
    process.terminate()
    try:
        return process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


def _published(directory: Path) -> ConnectionFile | None:
    try:
        return connection_file.read(directory)
    except UnavailableError:
        return None
