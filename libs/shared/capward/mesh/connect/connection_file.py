"""`connection.json`: how other programs reach the mesh that `capward up` runs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Final

import msgspec

from capward.errors import UnavailableError

FILE_NAME: Final = "connection.json"
DEFAULT_DIRECTORY: Final = ".capward"


class ConnectionFile(msgspec.Struct, frozen=True):
    api_url: str  # without /api/v1
    api_key: str
    nats: dict[str, str]  # worker, publisher, dashboard: URLs with credentials
    redis: dict[str, str]  # worker, publisher
    pids: dict[str, list[int]] = {}  # nats, redis and each service; empty under compose
    grpc_address: str = ""
    worker_identities: bool = False  # a worker may log in to NATS with its own id and token
    tls_ca: str = ""  # the CA file, if the mesh has TLS and the system does not know its CA

    def __repr__(self) -> str:
        return f"ConnectionFile({self.api_url!r}, ...)"  # the rest is secret


def default_directory(environment: Mapping[str, str] = os.environ) -> Path:
    return Path(environment.get("CAPWARD_DIR") or DEFAULT_DIRECTORY)


def read(directory: Path) -> ConnectionFile:
    path = directory / FILE_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=ConnectionFile)
    except FileNotFoundError:
        raise UnavailableError(
            f"no mesh is running in {directory}. Start one with `capward up`, or name one with "
            "CAPWARD_DIR, or with CAPWARD_URL and CAPWARD_API_KEY."
        ) from None
    except OSError as error:
        raise UnavailableError(f"{path} cannot be read: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError):
        raise UnavailableError(f"{path} is damaged. Restart `capward up` to write it.") from None
