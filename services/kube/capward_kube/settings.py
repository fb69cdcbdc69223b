"""The service's settings. It reaches the mesh over HTTP only, so it has no NATS or Redis."""

import os
import ssl
from pathlib import Path

from capward.mesh.base.errors import SetupError
from capward.mesh.connect import tls
from capward.mesh.kubernetes import access, kubeconfig
from capward.mesh.runtime.settings import FilePath, Port, ProcessSettings
from capward_kube import names


class Settings(ProcessSettings, frozen=True):
    webhook_port: Port = names.WEBHOOK_PORT
    extender_port: Port = names.EXTENDER_PORT
    tls_cert: FilePath = ""  # served on both ports
    tls_key: FilePath = ""
    scheduler_ca: FilePath = ""  # the extender takes only clients that this CA signed
    kubeconfig: FilePath = ""  # without one, the Pod's service account is used
    kube_context: str = ""

    def check(self) -> None:
        for name, path, what in (
            ("TLS_CERT", self.tls_cert, "the certificate to serve"),
            ("TLS_KEY", self.tls_key, "that certificate's key"),
            ("SCHEDULER_CA", self.scheduler_ca, "the CA that signed the scheduler's certificate"),
        ):
            if not path:
                raise SetupError(f"set CAPWARD_{name} to the file of {what}")
        for name, port in (("WEBHOOK", self.webhook_port), ("EXTENDER", self.extender_port)):
            if not port:
                raise SetupError(f"CAPWARD_{name}_PORT is not a port from 1 to 65535")
        if len({self.webhook_port, self.extender_port, self.health_port}) < 3:
            raise SetupError(
                "CAPWARD_WEBHOOK_PORT, CAPWARD_EXTENDER_PORT and CAPWARD_HEALTH_PORT must differ"
            )
        if bool(self.kubeconfig) != bool(self.kube_context):
            raise SetupError("set both CAPWARD_KUBECONFIG and CAPWARD_KUBE_CONTEXT, or neither")
        if not (self.kubeconfig or os.environ.get(access.HOST_VARIABLE)):
            raise SetupError("outside a Pod, set CAPWARD_KUBECONFIG and CAPWARD_KUBE_CONTEXT")

    def cluster_access(self) -> access.Access:
        if self.kubeconfig:
            return kubeconfig.load([Path(self.kubeconfig)], self.kube_context)
        return access.in_cluster(access.SERVICE_ACCOUNT)

    def webhook_tls(self) -> ssl.SSLContext:
        return tls.server_context(self.tls_cert, self.tls_key)

    def extender_tls(self) -> ssl.SSLContext:
        context = self.webhook_tls()
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(self.scheduler_ca)
        except OSError:
            raise SetupError(
                f"CAPWARD_SCHEDULER_CA: {self.scheduler_ca} is not a readable PEM certificate"
            ) from None
        return context
