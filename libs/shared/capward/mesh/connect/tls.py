"""TLS for every connection. A client always checks the server's certificate and its name.

A URL's scheme decides whether TLS is used, and nothing turns the checks off.
"""

import ipaddress
import ssl
from collections.abc import Mapping
from typing import Any, Final

from capward.mesh.base.environment import lookup_path
from capward.mesh.base.errors import SetupError

CA_VARIABLE: Final = "CAPWARD_TLS_CA"


def ca_from(environment: Mapping[str, str]) -> str:
    return lookup_path(environment, CA_VARIABLE)


def client_context(ca: str = "") -> ssl.SSLContext:
    """Trusts only the CAs in the file; without one, those of the system."""
    try:
        context = ssl.create_default_context(cafile=ca or None)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise SetupError(f"the CA file {ca} cannot be used: {cause}") from None
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


def server_context(cert: str, key: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(cert, key, password="")  # or OpenSSL would ask the terminal
    except OSError as error:
        cause = (
            "they must be PEM files that belong together, and the key must have no passphrase"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise SetupError(f"the certificate {cert} and key {key} cannot be used: {cause}") from None
    return context


def nats_options(url: str, ca: str) -> dict[str, Any]:
    """What `connect` needs for these servers. If one URL is tls://, all must use TLS."""
    secure = any(each.strip().lower().startswith(("tls://", "wss://")) for each in url.split(","))
    return {"tls": client_context(ca)} if secure else {}


def distrust(error: BaseException, server: str) -> str:
    """What to say if the error, or one behind it, means that the server is not trusted; or ""."""
    from nats.errors import SecureConnWantedError  # slow to import for a command

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, SecureConnWantedError):
            return f"{server} does not offer TLS, which its URL asks for"
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"the certificate of {server} is not trusted: {cause.verify_message.rstrip('.')}. "
                f"Set {CA_VARIABLE} to the file of the CA that signed it, and use a TLS URL with "
                "a host that it names."
            )
        cause = cause.__cause__ or cause.__context__
    return ""


class CertificateFailures:
    """Detects that no NATS server has a trusted certificate, before the first connection."""

    def __init__(self, url: str) -> None:
        self._servers = url.count(",") + 1
        self._in_a_row = 0
        self._ended = False

    def verdict(self, error: BaseException) -> str:
        """The reason to give up, once every server in a row has failed the check; or ""."""
        cause = "" if self._ended else distrust(error, "NATS")
        self._in_a_row = self._in_a_row + 1 if cause else 0
        return cause if self._in_a_row >= self._servers else ""

    def end(self) -> None:
        """It has connected. From now on a bad certificate is an outage, to be waited out."""
        self._ended = True


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
