"""A worker's own settings, from the environment and then from its `.env` file."""

import os
import re
import secrets
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Final

from capward.mesh.base.environment import lookup
from capward.mesh.protocol import documents, names
from capward.mesh.protocol.limits import NAME_CHARS

if TYPE_CHECKING:
    from capward.mesh.connect.enrolment import Trust

NO_TOKEN: Final = (
    "this mesh takes only workers with a token, and CAPWARD_WORKER_TOKEN is not set. "
    "`capward worker new NAME` writes a worker that has one. Or run "
    "`capward credential create ID --topic TOPIC`, and give this worker that id and the token."
)


def bad_token(worker_id: str) -> str:
    return (
        f"NATS refused the token of {worker_id}. It is wrong, revoked or expired, or not for that "
        "id; see `capward credential list`."
    )


def environment_with(env_file: str | os.PathLike[str] | None) -> dict[str, str]:
    """A path in the file is relative to the file."""
    saved = documents.load_env(Path(env_file)) if env_file and Path(env_file).exists() else {}
    folder = Path(env_file or ".").absolute().parent
    placed = {k: str(folder / v) if v and k.endswith("_FILE") else v for k, v in saved.items()}
    return placed | {name: value for name, value in os.environ.items() if value}


def token_in(environment: dict[str, str]) -> str:
    return lookup(environment, "CAPWARD_WORKER_TOKEN")


def trust_in(environment: dict[str, str]) -> "Trust | None":
    if not (path := environment.get("CAPWARD_TRUST_FILE")):
        return None
    from capward.mesh.connect import enrolment  # cryptography is slow to import

    return enrolment.load(Path(path))


def own_id(wanted: str) -> str:
    """The id itself, or a new one under a prefix."""
    if not names.is_credential_id(wanted):
        raise ValueError(f"{names.quoted(wanted)} is not a worker id. Use {names.WORKER_ID_RULE}.")
    if not wanted.endswith("*"):
        return wanted
    host = re.sub(r"[^a-z0-9-]", "", socket.gethostname().partition(".")[0].lower())[-24:]
    suffix = f"{host}-{secrets.token_hex(4)}".lstrip("-")
    return wanted[:-1] + suffix[len(wanted) - 1 - NAME_CHARS :]
