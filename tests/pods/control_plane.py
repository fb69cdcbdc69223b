"""The demo's control plane, with what tests add. No kubelet runs, so tests set statuses."""

import ipaddress
import secrets
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from capward_cli.demo import control_plane
from capward_cli.demo.control_plane import MERGE
from capward_cli.local.ports import LOOPBACK
from tests.pods.fakes import write_kubeconfig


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


class ControlPlane(control_plane.ControlPlane):
    def start(self):
        write_certificate(self.folder, "client", "system:masters")
        super().start("--client-ca-file=client.crt")
        self.kubeconfig = self.write_kubeconfig(self.folder / "kubeconfig", {"token": self.token})
        return self

    def write_kubeconfig(self, path, user):
        authority = {"certificate-authority": str(self.authority)}
        return write_kubeconfig(path, self.url, user, **authority)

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
