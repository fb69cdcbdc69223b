"""How to reach one API server: its address, the TLS settings and the token."""

import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Final, TypeVar

import httpx
import httpx2

from capward.mesh.base.errors import ConfigurationError
from capward.mesh.connect.urls import checked_secret, checked_url, is_loopback
from capward.mesh.protocol import documents

SERVICE_ACCOUNT: Final = Path("/var/run/secrets/kubernetes.io/serviceaccount")
HOST_VARIABLE: Final = "KUBERNETES_SERVICE_HOST"
TOKEN_SECONDS: Final = 60.0  # between renewals; a service account's token lasts at least 600

Client = TypeVar("Client", httpx.Client, httpx2.AsyncClient)


@dataclass
class Access:
    context: str | None  # of a kubeconfig; None in a cluster
    server: str
    reload: Callable[[], "Access"] = field(repr=False)  # reads the same source again
    tls: ssl.SSLContext | None = None  # None for plain HTTP
    token: str = field(default="", repr=False)
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)

    def renew_token(self) -> None:
        """Read the token or run its plugin again. A token for another server is not taken."""
        fresh = self.reload()
        if fresh.token and fresh.server == self.server:
            self.token = fresh.token

    def client(self, kind: type[Client], user_agent: str, **options: Any) -> Client:
        """An HTTP client for this server. It sends each request once, even on a 401."""

        def prepare(request: Any) -> Any:
            request.headers.update({"Accept": "application/json", "User-Agent": user_agent})
            if self.token:
                request.headers["Authorization"] = f"Bearer {self.token}"
            if self.server_name:
                request.extensions["sni_hostname"] = self.server_name
            return request

        direct = self.context is None or is_loopback(self.server)
        options |= {"verify": self.tls or False, "proxy": self.proxy, "trust_env": not direct}
        try:
            return kind(base_url=self.server, auth=prepare, **options)
        except (ValueError, ImportError, httpx.InvalidURL, httpx2.InvalidURL):
            raise ConfigurationError("the cluster's proxy is not an http or https URL") from None


def read_token(path: Path) -> str:
    text = documents.read_bytes(path).decode("utf-8-sig", "replace")
    return checked_secret(text, f"the token in {path}")


def tls_context(authority: bytes | None, what: str) -> ssl.SSLContext:
    """A context that trusts only this certificate authority, or else the system's."""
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
    """Act as the service account of the Pod that this process runs in."""
    host, port = os.environ.get(HOST_VARIABLE), os.environ.get("KUBERNETES_SERVICE_PORT")
    if not (host and port):
        raise ConfigurationError(
            f"this is not inside a cluster: {HOST_VARIABLE} or KUBERNETES_SERVICE_PORT is not "
            "set. Name a kubeconfig and a context instead."
        )
    address = f"[{host}]" if ":" in host else host
    server = checked_url(f"https://{address}:{port}", HOST_VARIABLE)
    tls = tls_context(documents.read_bytes(directory / "ca.crt"), str(directory / "ca.crt"))
    token = read_token(directory / "token")
    return Access(None, server, partial(in_cluster, directory), tls, token)
