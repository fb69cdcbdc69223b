"""How to reach one API server, and the service account of the Pod that we run in."""

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from capward.mesh.base.errors import ConfigurationError
from capward.mesh.connect.urls import checked_secret, checked_url, is_loopback
from capward.mesh.protocol import documents

SERVICE_ACCOUNT: Final = Path("/var/run/secrets/kubernetes.io/serviceaccount")
HOST_VARIABLE: Final = "KUBERNETES_SERVICE_HOST"


@dataclass(frozen=True)
class Access:
    context: str | None  # of a kubeconfig; None in a cluster
    server: str
    tls: ssl.SSLContext | None = None  # None for plain HTTP
    token: str = field(default="", repr=False)
    server_name: str = ""
    proxy: str = field(default="", repr=False)

    def client_options(self, agent: str) -> dict[str, Any]:
        """For an httpx client. Each request also needs `extensions`."""
        return {
            "base_url": self.server,
            "headers": {"Accept": "application/json", "User-Agent": agent}
            | ({"Authorization": f"Bearer {self.token}"} if self.token else {}),
            "verify": self.tls or False,
            "proxy": self.proxy or None,
            "trust_env": not (self.context is None or is_loopback(self.server)),
        }

    @property
    def extensions(self) -> dict[str, str]:
        return {"sni_hostname": self.server_name} if self.server_name else {}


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


def in_cluster(directory: Path) -> Access:
    host, port = os.environ.get(HOST_VARIABLE), os.environ.get("KUBERNETES_SERVICE_PORT")
    if not (host and port):
        raise ConfigurationError(
            f"this is not inside a cluster: {HOST_VARIABLE} or KUBERNETES_SERVICE_PORT is not "
            "set. Name a kubeconfig and a context instead."
        )
    address = f"[{host}]" if ":" in host else host
    authority = directory / "ca.crt"
    return Access(
        None,
        checked_url(f"https://{address}:{port}", HOST_VARIABLE),
        trusting(documents.read_bytes(authority), str(authority)),
        read_token(directory / "token"),
    )
