"""The gateway's settings."""

from capward.mesh.base.errors import SetupError
from capward.mesh.connect import tls
from capward.mesh.runtime.settings import FilePath, Port, ServiceSettings


class Settings(ServiceSettings, frozen=True):
    http_port: Port = 8081
    grpc_port: Port = 0  # 0 for none
    cors_origins: str = ""  # other sites that may read the API, separated by commas
    tls_cert: FilePath = ""  # the certificate for HTTPS and gRPC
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
