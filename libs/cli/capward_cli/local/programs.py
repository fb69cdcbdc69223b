"""Finding the servers' programs, and the command line of each process."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from capward.mesh.base.errors import SetupError
from capward.mesh.protocol import nats_version
from capward_cli.local import nats_download

# Debian installs nats-server in /usr/sbin, which is not on an ordinary user's PATH.
EXTRA_FOLDERS: Final = ("/usr/sbin", "/usr/local/sbin", "/usr/local/bin", "/opt/homebrew/bin")
VERSION_SECONDS: Final = 10.0  # for a program to print its version


def find_servers() -> dict[str, str]:
    """The programs for `nats` and `redis`, or an error that says how to install them."""
    redis = find_redis()  # first, since no download is worth making without it
    return {"nats": find_nats(), "redis": redis}


def find_redis() -> str:
    for program in (*_installed("redis-server"), *_installed("valkey-server")):
        return program
    line = _by_system("brew install redis", "sudo dnf install valkey")
    line = line or "sudo apt-get install redis-server"
    raise SetupError(f"cannot find redis-server. Run: {line}")


def find_nats() -> str:
    """The first that is new enough, on the PATH or in the cache. With apt, fills the cache."""
    cached = cache_folder() / "nats-server"
    for program in (*_installed("nats-server"), str(cached)):
        if is_supported_nats(program):
            return program
    missing = f"cannot find nats-server {nats_version.FLOOR_TEXT} or later"
    if nats_download.is_possible():
        notify(f"{missing}, so Debian's signed package is being unpacked into {cached.parent}")
        try:
            nats_download.fetch(cached, is_supported_nats)
        except SetupError as error:
            missing += f", and cannot fetch it ({error})"
        else:
            return str(cached)
    line = _by_system("brew install nats-server", "sudo dnf install nats-server")
    raise SetupError(f"{missing}. Run: {line or 'conda install -c conda-forge nats-server'}")


def cache_folder() -> Path:
    named = os.environ.get("XDG_CACHE_HOME", "")  # the standard ignores a relative one
    cache = named if os.path.isabs(named) else os.path.expanduser("~/.cache")
    return Path(cache, "capward").absolute()


def is_supported_nats(program: str) -> bool:
    try:
        done = subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=VERSION_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return nats_version.is_supported(done.stdout.decode(errors="replace"))


def _installed(name: str) -> Iterator[str]:
    """Every program of that name, in the order of the PATH."""
    seen = set()
    for folder in (*os.get_exec_path(), *EXTRA_FOLDERS):
        program = shutil.which(name, path=folder or os.curdir)
        if program and (real := os.path.realpath(program)) not in seen:
            seen.add(real)
            yield os.path.abspath(program)


def _by_system(homebrew: str, fedora: str) -> str:
    if sys.platform == "darwin" or shutil.which("brew"):
        return homebrew
    return fedora if shutil.which("dnf") else ""


def notify(message: str) -> None:
    with suppress(OSError):  # a closed terminal must not take the mesh down
        print(message, file=sys.stderr, flush=True)


def service_command(service: str) -> list[str]:
    # -P: a module in the working directory must not stand in for one of ours.
    return [sys.executable, "-P", "-m", f"capward_{service}"]
