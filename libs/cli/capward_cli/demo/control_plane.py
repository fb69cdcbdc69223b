"""A real etcd and kube-apiserver on free loopback ports, with no kubelet or controller."""

import json
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Final, Self, TypeVar

import httpx

from capward.errors import CapwardError, UnavailableError
from capward.mesh.base.errors import SetupError
from capward.mesh.connect import tls
from capward_cli.local import certificates, children
from capward_cli.local.folder import write_secret
from capward_cli.local.ports import LOOPBACK, free_port

START_SECONDS: Final = 90.0
MERGE: Final = {"Content-Type": "application/merge-patch+json"}
TENANT: Final = "tenant"  # a user who starts with no rights

T = TypeVar("T")


class ClusterError(CapwardError):
    """The API server refused, or warned of, something that it should have taken."""


def find(program: str) -> str:
    """The path of a program: where `deploy/dev` installs it, or else on the PATH."""
    folders = [str(Path(sys.prefix) / "kubernetes" / "bin"), *os.get_exec_path()]
    if not (found := shutil.which(program, path=os.pathsep.join(folders))):
        raise SetupError(
            f"cannot find {program}. Put etcd, kube-apiserver and kube-scheduler on the PATH, "
            "or, in a clone, run `deploy/dev demo kubernetes`, which installs them."
        )
    return os.path.abspath(found)


def accepted(response: httpx.Response) -> Any:
    if not response.is_success or "warning" in response.headers:
        raise ClusterError(response.headers.get("warning") or response.text)
    return response.json()


class ControlPlane(ExitStack):
    """Its processes end on exit, and also if this one is killed."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.port = folder, free_port()
        self.token, self.tenant_token = secrets.token_hex(16), secrets.token_hex(16)
        self.url, self.authority = f"https://{LOOPBACK}:{self.port}", folder / "tls" / "ca.pem"
        self._children: list[children.Child] = []

    def start(self, *options: str) -> Self:
        files, tokens = certificates.issue(self.authority.parent, [LOOPBACK]), "tokens.csv"
        users = f"{self.token},admin,1,system:masters\n{self.tenant_token},{TENANT},2\n"
        write_secret(self.folder / tokens, users)
        held = self.enter_context((self.folder / tokens).open())
        self._watchdog = children.Watchdog(held.fileno(), self.folder / tokens)
        self.callback(self._watchdog.stop)
        self.callback(children.stop, self._children, 0)  # they hold nothing worth a clean stop
        first = free_port([self.port])
        store, peer = (f"http://{LOOPBACK}:{n}" for n in (first, free_port([self.port, first])))
        etcd = f"""--data-dir=etcd --initial-cluster=default={peer}
            --listen-client-urls={store} --advertise-client-urls={store}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}"""
        server = f"""--etcd-servers={store} --secure-port={self.port}
            --bind-address={LOOPBACK} --advertise-address={LOOPBACK} --allow-privileged
            --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
            --token-auth-file={tokens} --authorization-mode=RBAC --anonymous-auth=false
            --service-account-issuer={self.url} --tls-cert-file=tls/server.pem
            --tls-private-key-file=tls/server.key --service-account-key-file=tls/server.pem
            --service-account-signing-key-file=tls/server.key"""
        self._trust = tls.client_context(files.ca)
        self.run("etcd", [find("etcd"), *etcd.split()])
        self.run("kube-apiserver", [find("kube-apiserver"), *server.split(), *options])
        self.http = self.enter_context(self.client(self.token))
        self.wait("the API server is ready", lambda: self.http.get("/readyz").is_success)
        return self

    def run(
        self, name: str, command: Sequence[str], environment: Mapping[str, str] | None = None
    ) -> children.Child:
        log = self.folder / f"{name}.log"
        child = children.Child(name, command, environment or {}, log, self.folder)
        self._children.append(child)
        child.start(self._watchdog.group)
        return child

    def end(self, child: children.Child) -> None:
        self._children.remove(child)
        children.stop([child], START_SECONDS)

    def wait(self, what: str, check: Callable[[], T | None], seconds: float = START_SECONDS) -> T:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for child in self._children:
                if child.process and child.process.poll() is not None:
                    raise UnavailableError(f"{child.name} ended: {child.last_error()}")
            with suppress(httpx.TransportError):
                if found := check():
                    return found
            time.sleep(0.05)
        raise UnavailableError(f"after {seconds:.0f} s, still waiting until {what}")

    def client(self, token: str) -> httpx.Client:
        return httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"},
            verify=self._trust,
            trust_env=False,
            timeout=30,
        )

    def create(self, path: str, body: Any, **query: str) -> Any:
        return accepted(self.http.post(path, json=body, params=query))

    def apply(self, manifests: Iterable[Mapping[str, Any]]) -> None:
        """As `kubectl apply --server-side` does."""
        for each in manifests:
            version, metadata = each["apiVersion"], each["metadata"]
            path = "/api/v1" if version == "v1" else f"/apis/{version}"
            path += f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
            plural = each["kind"].lower() + ("es" if each["kind"].endswith("s") else "s")
            response = self.http.patch(
                f"{path}/{plural}/{metadata['name']}",
                json=each,
                params={"fieldManager": "capward", "force": "true", "fieldValidation": "Strict"},
                headers={"Content-Type": "application/apply-patch+yaml"},
            )
            accepted(response)

    def kubeconfig_of(self, namespace: str, account: str) -> Path:
        """A file whose context `demo` acts as the service account."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        token = self.create(path, {"spec": {}})["status"]["token"]
        cluster = {"server": self.url, "certificate-authority": str(self.authority)}
        config = {
            "current-context": "demo",
            "contexts": [{"name": "demo", "context": {"cluster": "demo", "user": account}}],
            "clusters": [{"name": "demo", "cluster": cluster}],
            "users": [{"name": account, "user": {"token": token}}],
        }
        write_secret(file := self.folder / f"{account}.kubeconfig", json.dumps(config))
        return file
