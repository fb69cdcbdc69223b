"""What the services that outside parties connect to have in common: TLS, and a shared port."""

import resource
import socket
from contextlib import suppress

from capward.mesh.base.errors import SetupError
from capward.mesh.connect import tls
from capward.mesh.runtime.settings import FilePath, ServiceSettings


class ListenerSettings(ServiceSettings, frozen=True):
    tls_cert: FilePath = ""  # the certificate for the service's ports
    tls_key: FilePath = ""
    allow_plaintext: bool = False  # may listen beyond loopback without TLS

    def check(self) -> None:
        """Refuse a certificate that cannot be served, and plain text that nobody asked for."""
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SetupError("set both CAPWARD_TLS_CERT and CAPWARD_TLS_KEY, or neither")
        if self.tls_cert:
            tls.server_context(self.tls_cert, self.tls_key)
        elif not (tls.is_loopback(self.http_host) or self.allow_plaintext):
            raise SetupError(
                f"CAPWARD_HTTP_HOST {self.http_host} is beyond loopback, where API keys would "
                "travel unencrypted. Set CAPWARD_TLS_CERT and CAPWARD_TLS_KEY, or, if something "
                "else protects the network, CAPWARD_ALLOW_PLAINTEXT=true."
            )


def bind(host: str, port: int, service: str, port_variable: str) -> socket.socket:
    """A socket that does not listen yet, on a port that replicas share."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise SetupError(
            f"the {service} cannot listen on {host}:{port}: {error.strerror}. "
            f"Choose another CAPWARD_HTTP_HOST or {port_variable}."
        ) from None
    return listener


def raise_file_limit(wanted: int) -> int:
    """As far as the system allows. Returns how many of `wanted` files the process may open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(OSError, ValueError):
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
