"""The service's settings. It reaches the mesh over HTTP only, so it has no NATS or Redis."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import msgspec

from capward.mesh.base.environment import lookup, lookup_path
from capward.mesh.base.errors import SetupError
from capward.mesh.connect import tls
from capward.mesh.kubernetes import access, kubeconfig
from capward_kube import names


class Settings(msgspec.Struct, frozen=True):
    host: str
    webhook_port: int
    extender_port: int
    health_port: int  # 0 for none
    cert: str
    key: str
    client_ca: str
    kubeconfig: str
    context: str

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        def path(name: str, what: str) -> str:
            if not (found := lookup_path(environment, name)):
                raise SetupError(f"set {name} to the file of {what}")
            return found

        def port(name: str, default: int) -> int:
            if (text := lookup(environment, name)) in ("", str(default)):
                return default
            if not (text.isdecimal() and len(text) <= 5 and 0 < int(text) < 2**16):
                raise SetupError(f"{name} is not a port from 1 to 65535")
            return int(text)

        settings = cls(
            lookup(environment, "CAPWARD_HTTP_HOST") or "127.0.0.1",
            port("CAPWARD_WEBHOOK_PORT", names.WEBHOOK_PORT),
            port("CAPWARD_EXTENDER_PORT", names.EXTENDER_PORT),
            port("CAPWARD_HEALTH_PORT", 0),
            path("CAPWARD_TLS_CERT", "the certificate to serve"),
            path("CAPWARD_TLS_KEY", "that certificate's key"),
            path("CAPWARD_SCHEDULER_CA", "the CA that signed the scheduler's client certificate"),
            lookup_path(environment, "CAPWARD_KUBECONFIG"),
            lookup(environment, "CAPWARD_KUBE_CONTEXT"),
        )
        if bool(settings.kubeconfig) != bool(settings.context):
            raise SetupError("set both CAPWARD_KUBECONFIG and CAPWARD_KUBE_CONTEXT, or neither")
        if len({settings.webhook_port, settings.extender_port, settings.health_port}) < 3:
            raise SetupError(
                "CAPWARD_WEBHOOK_PORT, CAPWARD_EXTENDER_PORT and CAPWARD_HEALTH_PORT must differ"
            )
        if not (settings.kubeconfig or environment.get(access.HOST_VARIABLE)):
            raise SetupError("outside a Pod, set CAPWARD_KUBECONFIG and CAPWARD_KUBE_CONTEXT")
        return settings

    def find_cluster(self) -> access.Access:
        if self.kubeconfig:
            return kubeconfig.load([Path(self.kubeconfig)], self.context)
        return access.in_cluster(access.SERVICE_ACCOUNT)

    def for_anyone(self) -> ssl.SSLContext:
        return tls.server_context(self.cert, self.key)

    def for_scheduler(self) -> ssl.SSLContext:
        context = self.for_anyone()
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(self.client_ca)
        except OSError:
            raise SetupError(
                f"CAPWARD_SCHEDULER_CA: {self.client_ca} is not a readable PEM certificate"
            ) from None
        return context
