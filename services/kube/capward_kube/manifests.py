"""What a cluster needs once: the service, a stock kube-scheduler that calls it, and the webhook."""

import base64
import hashlib
from dataclasses import dataclass, field
from typing import Any, Final

from capward.mesh.base.errors import ConfigurationError, check_label
from capward.mesh.connect.tls import CA_VARIABLE
from capward.mesh.kubernetes import objects
from capward.mesh.kubernetes.objects import RBAC, Manifest
from capward_kube import names

HOME: Final = "capward"  # the namespace
KUBE: Final = "capward-kube"
SCHEDULER: Final = "capward-scheduler"
BINDER_ROLE: Final = "capward-binder"
TENANT_ROLE: Final = "capward-tenant"
SCHEDULER_IMAGE: Final = "registry.k8s.io/kube-scheduler:v1.34.3"
TLS_FOLDER: Final = "/etc/capward/tls"

_READ: Final = "get list watch"
_WRITE: Final = f"{_READ} create update patch delete deletecollection"


@dataclass(frozen=True)
class Certificates:
    """PEM. Each pair is a certificate and its key."""

    authority: bytes
    server: tuple[bytes, bytes] = field(repr=False)
    scheduler: tuple[bytes, bytes] = field(repr=False)


def check_namespace(name: str) -> None:
    check_label(name, "namespace")
    if name.startswith("kube-"):
        raise ConfigurationError(f"the namespace {name} is Kubernetes' own. Choose another.")


def host_name(home: str) -> str:
    return f"{KUBE}.{home}.svc"


def manifest(version: str, kind: str, name: str, namespace: str = "", **body: Any) -> Manifest:
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    labels = {"app.kubernetes.io/part-of": "capward"} | body.pop("labels", {})
    return {"apiVersion": version, "kind": kind, "metadata": metadata | {"labels": labels}, **body}


def account(name: str, namespace: str) -> Manifest:
    return {"kind": "ServiceAccount", "name": name, "namespace": namespace}


def grant(
    name: str, role: str, subjects: list[Manifest], namespace: str = "", kind: str = "ClusterRole"
) -> Manifest:
    """Bind a role in one namespace, or in the whole cluster if none is given."""
    binding = "RoleBinding" if namespace else "ClusterRoleBinding"
    reference = {"apiGroup": RBAC, "kind": kind, "name": role}
    return manifest(f"{RBAC}/v1", binding, name, namespace, roleRef=reference, subjects=subjects)


def render(
    mesh_url: str,
    *,
    home: str = HOME,
    image: str = objects.IMAGE,
    scheduler_image: str = SCHEDULER_IMAGE,
    mesh_ca: bool = False,
    certificates: Certificates | None = None,
) -> list[Manifest]:
    """Without `certificates`, the two TLS Secrets and the webhook's caBundle are left out."""
    check_namespace(home)
    objects.check_image(image)
    objects.check_image(scheduler_image)
    configuration = objects.to_yaml([scheduler_configuration(home)])
    ports = {"webhook": names.WEBHOOK_PORT, "extender": names.EXTENDER_PORT}
    service = {
        "selector": {"app.kubernetes.io/name": KUBE},
        "sessionAffinity": "ClientIP",  # a Pod is bound by the replica that filtered for it
        "ports": [{"name": name, "port": port} for name, port in ports.items()],
    }
    # Both read their files only at start, so new files must make new Pods.
    files = configuration.encode() + (certificates.server[0] if certificates else b"")
    checksum = hashlib.sha256(files).hexdigest()[:16]
    return [
        manifest("v1", "Namespace", home),
        *_rbac(home),
        *(_secrets(home, certificates) if certificates else ()),
        manifest("v1", "ConfigMap", SCHEDULER, home, data={"config.yaml": configuration}),
        manifest("v1", "Service", KUBE, home, spec=service),
        _deployment(KUBE, home, checksum, *_kube(image, mesh_url, mesh_ca=mesh_ca)),
        _deployment(SCHEDULER, home, checksum, *_scheduler(scheduler_image)),
        _webhook(home, certificates),
    ]


def scheduler_configuration(home: str) -> Manifest:
    # The scheduler samples a large cluster before it calls an extender, and could miss the few
    # nodes that are allowed. Both percentages turn that off.
    preemption = {"name": "DefaultPreemption", "args": {"minCandidateNodesPercentage": 100}}
    files = {"caFile": "ca.crt", "certFile": "tls.crt", "keyFile": "tls.key"}
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {
            "leaderElect": True,
            "resourceNamespace": home,
            "resourceName": SCHEDULER,
        },
        "percentageOfNodesToScore": 100,
        "profiles": [{"schedulerName": names.SCHEDULER, "pluginConfig": [preemption]}],
        "extenders": [
            {
                "urlPrefix": f"https://{host_name(home)}:{names.EXTENDER_PORT}",
                "enableHTTPS": True,
                "tlsConfig": {name: f"{TLS_FOLDER}/{file}" for name, file in files.items()},
                **{f"{verb}Verb": verb for verb in ("filter", "preempt", "bind")},
                "nodeCacheCapable": True,
                "ignorable": False,
                "httpTimeout": "30s",  # above the sum of the extender's own limits
            }
        ],
    }


def _rule(resources: str, verbs: str, group: str = "") -> Manifest:
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


def _rbac(home: str) -> list[Manifest]:
    roles = {
        KUBE: [_rule("nodes", _READ), _rule("namespaces", "get list")],
        # The next two are granted in each protected namespace, and nowhere else.
        BINDER_ROLE: [_rule("pods", "list patch"), _rule("pods/binding", "create")],
        TENANT_ROLE: [
            _rule("pods configmaps secrets", _WRITE),
            _rule("pods/log events", _READ),
            _rule("jobs cronjobs", _WRITE, "batch"),
            _rule("deployments replicasets statefulsets", _WRITE, "apps"),
        ],
    }
    lease = [
        _rule("leases", "create", "coordination.k8s.io"),
        _rule("leases", "get update", "coordination.k8s.io") | {"resourceNames": [SCHEDULER]},
    ]
    scheduler = [account(SCHEDULER, home)]
    return [
        *(
            manifest("v1", "ServiceAccount", name, home, automountServiceAccountToken=False)
            for name in (KUBE, SCHEDULER)
        ),
        *(manifest(f"{RBAC}/v1", "ClusterRole", name, rules=each) for name, each in roles.items()),
        manifest(f"{RBAC}/v1", "Role", SCHEDULER, home, rules=lease),
        grant(KUBE, KUBE, [account(KUBE, home)]),
        grant(SCHEDULER, "system:kube-scheduler", scheduler),
        grant(f"{SCHEDULER}-volumes", "system:volume-scheduler", scheduler),
        grant(SCHEDULER, SCHEDULER, scheduler, home, "Role"),
    ]


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _secrets(home: str, certificates: Certificates) -> list[Manifest]:
    def secret(name: str, pair: tuple[bytes, bytes]) -> Manifest:
        files = {"ca.crt": certificates.authority, "tls.crt": pair[0], "tls.key": pair[1]}
        data = {file: _encoded(pem) for file, pem in files.items()}
        return manifest("v1", "Secret", f"{name}-tls", home, type="kubernetes.io/tls", data=data)

    return [secret(KUBE, certificates.server), secret(SCHEDULER, certificates.scheduler)]


def _kube(image: str, mesh_url: str, *, mesh_ca: bool) -> tuple[Manifest, Manifest]:
    variables = {
        "CAPWARD_HTTP_HOST": "0.0.0.0",
        "CAPWARD_HEALTH_PORT": str(names.HEALTH_PORT),
        "CAPWARD_TLS_CERT": f"{TLS_FOLDER}/tls.crt",
        "CAPWARD_TLS_KEY": f"{TLS_FOLDER}/tls.key",
        "CAPWARD_SCHEDULER_CA": f"{TLS_FOLDER}/ca.crt",
    }
    volumes = {}
    if mesh_ca:
        variables[CA_VARIABLE] = "/etc/capward/mesh/ca.crt"
        only_ca = [{"key": "ca.crt", "path": "ca.crt"}]
        volumes["mesh"] = {"secret": {"secretName": KUBE, "items": only_ca}}
    probe = {"httpGet": {"scheme": "HTTPS", "port": names.WEBHOOK_PORT, "path": "/readyz"}}
    liveness = {"httpGet": {"port": "health", "path": "/healthz"}, "timeoutSeconds": 5}
    container = {
        "image": image,
        "command": ["capward", "run", "kube"],
        "env": objects.mesh_variables(mesh_url, KUBE)
        + [{"name": name, "value": value} for name, value in variables.items()],
        "ports": [{"name": "health", "containerPort": names.HEALTH_PORT}],
        "livenessProbe": liveness | {"failureThreshold": 6},
        "readinessProbe": probe | {"periodSeconds": 5, "timeoutSeconds": 3},
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},  # until the Service stops routing
    }
    return container, volumes


def _scheduler(image: str) -> tuple[Manifest, Manifest]:
    command = ["kube-scheduler", "--config=/etc/capward/scheduler/config.yaml", "--secure-port=0"]
    return {"image": image, "command": command}, {"scheduler": {"configMap": {"name": SCHEDULER}}}


def _deployment(
    name: str, home: str, checksum: str, container: Manifest, volumes: Manifest
) -> Manifest:
    labels = {"app.kubernetes.io/name": name}
    volumes = {"tls": {"secret": {"secretName": f"{name}-tls"}}} | volumes
    container = {
        "name": name,
        **container,
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
        "securityContext": objects.confined_container(),
        "volumeMounts": [
            {"name": each, "mountPath": f"/etc/capward/{each}", "readOnly": True}
            for each in volumes
        ],
    }
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    }
    template = {
        "metadata": {"labels": labels, "annotations": {"capward/files": checksum}},
        "spec": {
            **objects.confined_pod(name),
            "topologySpreadConstraints": [spread],
            "containers": [container],
            "volumes": [{"name": each, **source} for each, source in volumes.items()],
        },
    }
    spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
    return manifest("apps/v1", "Deployment", name, home, spec=spec)


def _webhook(home: str, certificates: Certificates | None) -> Manifest:
    def rule(operation: str, *resources: str) -> Manifest:
        core = {"apiGroups": [""], "apiVersions": ["v1"]}
        return core | {"operations": [operation], "resources": list(resources)}

    service = {"namespace": home, "name": KUBE, "port": names.WEBHOOK_PORT}
    trust = {"caBundle": _encoded(certificates.authority)} if certificates else {}
    protected = [
        {"key": names.POLICY, "operator": "Exists"},
        # Otherwise a label on `home` would keep the webhook's own Pods from starting.
        {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": [home]},
    ]
    webhook = {
        "name": "placement.capward.internal",
        "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": service | {"path": names.ADMIT_PATH}, **trust},
        "failurePolicy": "Fail",
        "sideEffects": "None",
        "timeoutSeconds": 5,
        "namespaceSelector": {"matchExpressions": protected},  # a Binding has no labels
        "rules": [
            rule("CREATE", "pods", "pods/binding", "bindings"),
            rule("UPDATE", "pods/ephemeralcontainers"),
        ],
    }
    version = "admissionregistration.k8s.io/v1"
    return manifest(version, "ValidatingWebhookConfiguration", KUBE, webhooks=[webhook])
