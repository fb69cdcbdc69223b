"""Reading a variable, or the file that `<name>_FILE` names."""

from collections.abc import Mapping
from pathlib import Path

from capward.mesh.base.errors import SetupError


def is_sentinel_url(url: str) -> bool:
    return url.partition("://")[0].endswith("+sentinel")


def lookup(environment: Mapping[str, str], name: str) -> str:
    if path := environment.get(f"{name}_FILE"):
        try:
            return Path(path).read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise SetupError(f"{name}_FILE cannot be read: {error}") from None
    return environment.get(name, "").strip()


def lookup_path(environment: Mapping[str, str], name: str) -> str:
    """For a variable that names a file anyway, and so means the same with `_FILE`."""
    path = (environment.get(f"{name}_FILE") or environment.get(name, "")).strip()
    if "-----BEGIN" in path or "\n" in path:  # an error about the path would show the key
        raise SetupError(f"{name} takes the path of a PEM file, not its text")
    return path
