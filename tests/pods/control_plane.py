"""A real etcd and kube-apiserver on free loopback ports. No kubelet runs, so tests set statuses."""

import ipaddress
import secrets
import ssl
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from capward_cli.local.ports import LOOPBACK, free_port
from tests.pods.fakes import write_kubeconfig
from tests.support.mesh import until

PROGRAMS = Path(sys.prefix) / "kubernetes" / "bin"
MERGE = {"Content-Type": "application/merge-patch+json"}


def write_certificate(folder, name, group="servers"):
    """NAME.key, and NAME.crt, which is its own authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name},O={group}")
    now, day = datetime.now(UTC), timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address(LOOPBACK))
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    form = serialization.PrivateFormat.TraditionalOpenSSL
    (folder / f"{name}.key").write_bytes(key.private_bytes(pem, form, plain))
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))


@contextmanager
def _running(folder, program, *arguments):
    assert (PROGRAMS / program).exists(), f"{program} is missing; run deploy/dev test --kubernetes"
    with (folder / f"{program}.log").open("wb") as log:
        process = subprocess.Popen(
            [PROGRAMS / program, *arguments], cwd=folder, stdout=log, stderr=log
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.token, self.port = folder, secrets.token_hex(16), free_port()
        self.url, self.authority = f"https://{LOOPBACK}:{self.port}", folder / "tls.crt"

    def start(self):
        folder = self.folder
        write_certificate(folder, "tls")
        write_certificate(folder, "client", "system:masters")
        (folder / "tokens.csv").write_text(f'{self.token},admin,1,"system:masters"\n')
        first = free_port([self.port])
        store, peer = (f"http://{LOOPBACK}:{n}" for n in (first, free_port([self.port, first])))
        etcd = f"""etcd --data-dir=etcd --initial-cluster=default={peer}
            --listen-client-urls={store} --advertise-client-urls={store}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}"""
        server = f"""kube-apiserver --etcd-servers={store} --secure-port={self.port}
            --bind-address={LOOPBACK} --advertise-address={LOOPBACK}
            --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
            --tls-cert-file=tls.crt --tls-private-key-file=tls.key --client-ca-file=client.crt
            --token-auth-file=tokens.csv --authorization-mode=RBAC --anonymous-auth=false
            --service-account-issuer={self.url} --service-account-key-file=tls.key
            --service-account-signing-key-file=tls.key"""
        processes = [self.enter_context(_running(folder, *line.split())) for line in (etcd, server)]
        self.http = self.enter_context(self.client(self.token))
        until(lambda: self._is_ready(processes), 90)
        self.kubeconfig = self.write_kubeconfig(folder / "kubeconfig", {"token": self.token})
        return self

    def _is_ready(self, processes):
        assert all(each.poll() is None for each in processes), f"see the logs in {self.folder}"
        try:
            return self.http.get("/readyz").is_success
        except httpx.TransportError:
            return False

    def client(self, token):
        return httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self.authority),
            trust_env=False,
            timeout=30,
        )

    def write_kubeconfig(self, path, user):
        authority = {"certificate-authority": str(self.authority)}
        return write_kubeconfig(path, self.url, user, **authority)

    def create(self, path, body, **query):
        response = self.http.post(path, json=body, params=query)
        assert response.is_success, response.text
        assert "warning" not in response.headers, response.headers["warning"]
        return response.json()

    def forward(self, request):
        """Pass on what a scripted server received, as the admin."""
        headers = {"Content-Type": "application/json"}
        answer = self.http.request(
            request.method, request.path, content=request.body, headers=headers
        )
        return answer.status_code, answer.content


class Namespace:
    def __init__(self, plane, name=None, labels=None):
        self.plane, self.name = plane, name or f"test-{secrets.token_hex(4)}"
        self.path = f"/api/v1/namespaces/{self.name}"
        plane.create("/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})
        plane.create(f"{self.path}/serviceaccounts", {"metadata": {"name": "default"}})

    def add(self, name, hours=48, phase="Succeeded", **metadata):
        """A Pod that finished that long ago. With None, its container has no status."""
        body = {"metadata": {"name": name, "labels": {"app": "etl"}} | metadata}
        body["spec"] = {"containers": [{"name": "main", "image": "none"}]}
        created = self.plane.create(f"{self.path}/pods", body)
        status = {"phase": phase}
        if hours is not None:
            moment = f"{datetime.now(UTC) - timedelta(hours=hours):%Y-%m-%dT%H:%M:%SZ}"
            state = {"terminated": {"exitCode": 0, "finishedAt": moment}}
            status["containerStatuses"] = [{"name": "main", "state": state}]
        self.patch(f"{name}/status", {"status": status})
        return created["metadata"]["uid"]

    def patch(self, name, change):
        response = self.plane.http.patch(f"{self.path}/pods/{name}", json=change, headers=MERGE)
        assert response.is_success, response.text

    def remove(self, name):
        self.plane.http.delete(f"{self.path}/pods/{name}").raise_for_status()

    def names(self):
        items = self.plane.http.get(f"{self.path}/pods").json()["items"]
        return {each["metadata"]["name"] for each in items}

    def options(self, kubeconfig=None):
        access = ["--kubeconfig", str(kubeconfig or self.plane.kubeconfig), "--context", "test"]
        return ["--namespace", self.name, "--selector", "app=etl", *access]
