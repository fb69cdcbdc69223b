"""How to reach one API server, and the service account of the Pod that we run in."""

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from capward.mesh import documents
from capward_reaper.addresses import checked_secret, checked_url
from capward_reaper.core.errors import ConfigurationError
from capward_reaper.core.records import Credentials

SERVICE_ACCOUNT: Final = Path("/var/run/secrets/kubernetes.io/serviceaccount")
HOST_VARIABLE: Final = "KUBERNETES_SERVICE_HOST"


@dataclass(frozen=True)
class Access:
    credentials: Credentials
    server: str
    tls: ssl.SSLContext | None = None  # None for plain HTTP
    token: str = field(default="", repr=False)
    server_name: str = ""
    proxy: str = field(default="", repr=False)


def read_token(path: Path) -> str:
    text = documents.decode(documents.read_bytes(path), str(path))
    return checked_secret(text, f"the token in {path}")


def trusting(authority: bytes | None, what: str) -> ssl.SSLContext:
    """A context that trusts only this authority, or else the system's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority is None:
        context.load_default_certs()
        return context
    try:
        context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise ConfigurationError(f"{what} is not a PEM certificate") from None
    return context


def in_cluster(directory: Path, *, explicit: bool) -> Access:
    host, port = os.environ.get(HOST_VARIABLE), os.environ.get("KUBERNETES_SERVICE_PORT")
    if not (host and port):
        raise ConfigurationError(
            f"this is not inside a cluster: {HOST_VARIABLE} or KUBERNETES_SERVICE_PORT is not "
            "set. Name a kubeconfig and a context instead."
        )
    address = f"[{host}]" if ":" in host else host
    authority = directory / "ca.crt"
    return Access(
        Credentials("in_cluster", None, explicit),
        checked_url(f"https://{address}:{port}", HOST_VARIABLE),
        trusting(documents.read_bytes(authority), str(authority)),
        read_token(directory / "token"),
    )
