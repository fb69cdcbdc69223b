"""Finding the servers' programs, and the command line of each process."""

import os
import re
import shutil
import subprocess
import sys
from typing import Final

from capward.mesh.base.errors import SetupError

# Debian installs nats-server in /usr/sbin, which is not on an ordinary user's PATH.
EXTRA_FOLDERS: Final = ("/usr/sbin", "/usr/local/sbin", "/usr/local/bin", "/opt/homebrew/bin")
_NAMES: Final = {"nats": ("nats-server",), "redis": ("redis-server", "valkey-server")}


def find_servers() -> dict[str, str]:
    """The programs for `nats` and `redis`, or an error that says how to install them."""
    search_path = os.pathsep.join([*os.get_exec_path(), *EXTRA_FOLDERS])
    found = {
        server: os.path.abspath(program)
        for server, names in _NAMES.items()
        for name in reversed(names)
        if (program := shutil.which(name, path=search_path))
    }
    if missing := [names[0] for server, names in _NAMES.items() if server not in found]:
        raise SetupError(f"cannot find {' or '.join(missing)}. Run: {_install_command(missing)}")
    return found


def has_callout(nats_server: str) -> bool:
    printed = subprocess.run([nats_server, "--version"], capture_output=True, text=True).stdout
    version = re.search(r"(\d+)\.(\d+)", printed)
    return version is not None and tuple(map(int, version.groups())) >= (2, 10)


def _install_command(programs: list[str]) -> str:
    packages = " ".join(programs)
    if sys.platform == "darwin":
        return f"brew install {packages.replace('redis-server', 'redis')}"
    if shutil.which("dnf"):
        return f"sudo dnf install {packages.replace('redis-server', 'valkey')}"
    return f"sudo apt-get install {packages}"


def service_command(service: str) -> list[str]:
    # -P: a module in the working directory must not stand in for one of ours.
    return [sys.executable, "-P", "-m", f"capward_{service}"]
