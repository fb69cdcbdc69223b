"""A control plane with capward's own manifests applied, and fake Nodes.

No kubelet starts the two Deployments. Their programs run here instead, each as its service
account, so only addresses and the paths of files differ from a real cluster.
"""

import json
from collections.abc import Mapping
from typing import Any, Final

import httpx

from capward.mesh.connect import tls
from capward.mesh.edge.placement import Candidate
from capward_cli.demo.control_plane import MERGE, TENANT, ControlPlane, accepted, find
from capward_cli.local import programs, temporary
from capward_cli.local.ports import LOOPBACK, free_port
from capward_cli.nouns.kube import issue_certificates
from capward_kube import manifests, names, tenants
from capward_kube.manifests import HOME, KUBE, SCHEDULER

WAIT_SECONDS: Final = 45.0  # far below the five minutes after which the scheduler retries anyway


def pod(name: str, **spec: Any) -> dict[str, Any]:
    containers = [{"name": "main", "image": "none"}]
    spec = {"schedulerName": names.SCHEDULER, "containers": containers} | spec
    return {"metadata": {"name": name}, "spec": spec}


def pods(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


class ProtectedCluster:
    def __init__(self, plane: ControlPlane, mesh_url: str, api_key: str) -> None:
        self.plane, self.certificates = plane, plane.folder / "capward"
        self.tenant = plane.enter_context(plane.client(plane.tenant_token))
        webhook_port = free_port()
        extender_port = free_port([webhook_port])
        self.webhook_url = f"https://{LOOPBACK}:{webhook_port}"
        self.extender_url = f"https://{LOOPBACK}:{extender_port}"
        self.manifests = manifests.render(
            mesh_url, certificates=issue_certificates(self.certificates, LOOPBACK)
        )
        client = self.manifests[-1]["webhooks"][0]["clientConfig"]
        client["url"] = self.webhook_url + client.pop("service")["path"]
        plane.apply(self.manifests)
        self.settings: Mapping[str, object] = {
            "CAPWARD_URL": mesh_url,
            "CAPWARD_API_KEY": api_key,
            "CAPWARD_WEBHOOK_PORT": webhook_port,
            "CAPWARD_EXTENDER_PORT": extender_port,
            "CAPWARD_TLS_CERT": self.certificates / "server.pem",
            "CAPWARD_TLS_KEY": self.certificates / "server.key",
            "CAPWARD_SCHEDULER_CA": self.certificates / "ca.pem",
            "CAPWARD_KUBECONFIG": plane.kubeconfig_of(HOME, KUBE),
            "CAPWARD_KUBE_CONTEXT": "demo",
        }

    def start_kube(self) -> None:
        environment = temporary.own_environment(self.settings)
        self.kube = self.plane.run("kube", programs.service_command("kube"), environment)
        trust = tls.client_context(str(self.certificates / "ca.pem"))
        with httpx.Client(base_url=self.webhook_url, verify=trust, trust_env=False) as http:
            self.plane.wait("kube is ready", lambda: http.get("/readyz").is_success)

    def start_scheduler(self) -> None:
        configuration = manifests.scheduler_configuration(HOME)
        kubeconfig = self.plane.kubeconfig_of(HOME, SCHEDULER)
        configuration["clientConnection"] = {"kubeconfig": str(kubeconfig)}
        files = {"caFile": "ca.pem", "certFile": "scheduler.pem", "keyFile": "scheduler.key"}
        configuration["extenders"][0] |= {
            "urlPrefix": self.extender_url,
            "tlsConfig": {name: str(self.certificates / file) for name, file in files.items()},
        }
        (self.plane.folder / "scheduler.json").write_text(json.dumps(configuration))
        command = [find("kube-scheduler"), "--config=scheduler.json", "--secure-port=0"]
        self.plane.run("kube-scheduler", command)

    def add_namespace(self, name: str, policy: str = "", user: str = TENANT) -> None:
        """Return once the webhook protects it. Without a policy it is an ordinary namespace."""
        plain = [manifests.manifest("v1", "Namespace", name)]
        self.plane.apply(tenants.render(name, policy, users=[user]) if policy else plain)
        self.plane.apply([manifests.manifest("v1", "ServiceAccount", "default", name)])

        def is_ready() -> bool:
            probe = pod("probe", schedulerName="default-scheduler")
            tried = self.plane.http.post(pods(name), json=probe, params={"dryRun": "All"})
            return "SCHEDULER_ROUTE" in tried.text if policy else tried.is_success

        self.plane.wait(f"the namespace {name} is in force", is_ready, WAIT_SECONDS)
        if policy and user == TENANT:
            self.plane.wait("the tenant has rights", lambda: self.tenant.get(pods(name)).is_success)

    def add_node(self, name: str, /, boot_id: str = "boot-1", **labels: str) -> Candidate:
        status = {"allocatable": {"cpu": "4", "pods": "110"}, "nodeInfo": {"bootID": boot_id}}
        node = {"metadata": {"name": name, "labels": labels}, "status": status}
        uid = self.plane.create("/api/v1/nodes", node)["metadata"]["uid"]
        untainted = {"spec": {"taints": None}}
        accepted(self.plane.http.patch(f"/api/v1/nodes/{name}", json=untainted, headers=MERGE))
        return Candidate(name, uid, boot_id)

    def pod_status(self, namespace: str, name: str) -> tuple[Any, str]:
        """The Pod, and why the scheduler last left it unbound."""
        found = accepted(self.plane.http.get(f"{pods(namespace)}/{name}"))
        conditions = found["status"].get("conditions", ())
        return found, " ".join(each.get("message", "") for each in conditions)

    def wait_until_bound(self, namespace: str, name: str) -> Any:
        """Wait until the Pod has a node, and return the Pod."""

        def check() -> Any:
            found, _ = self.pod_status(namespace, name)
            return found if found["spec"].get("nodeName") else None

        return self.plane.wait(f"the Pod {name} is bound", check, WAIT_SECONDS)

    def wait_until_unbound(self, namespace: str, name: str, code: str) -> str:
        """Wait until the Pod is unbound for this reason, and return the scheduler's message."""

        def check() -> str:
            found, why = self.pod_status(namespace, name)
            return why if code in why and not found["spec"].get("nodeName") else ""

        return self.plane.wait(f"the Pod {name} waits with {code}", check, WAIT_SECONDS)
