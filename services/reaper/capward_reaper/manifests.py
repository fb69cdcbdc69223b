"""A CronJob that runs the reaper, with no more rights than its mode needs."""

import re
from typing import Any, Final

from capward.mesh.base.errors import ConfigurationError, check_label
from capward.mesh.connect.tls import CA_VARIABLE
from capward.mesh.kubernetes import objects
from capward.mesh.kubernetes.objects import IMAGE, RBAC, Manifest
from capward_reaper.core.policy import Policy

NAME: Final = "capward-reaper"
SCHEDULE: Final = "17 * * * *"
NAME_CHARACTERS: Final = 52  # Kubernetes adds 11 to name each Job
RUN_SECONDS: Final = 1800
CA_FOLDER: Final = "/etc/capward"

_FIELD: Final = r"[0-9A-Za-z*?/,-]+"
_SCHEDULE: Final = (
    rf"@(yearly|annually|monthly|weekly|daily|midnight|hourly)|{_FIELD}( {_FIELD}){{4}}"
)


def render(
    policy: Policy,
    *,
    apply: bool = False,
    name: str = NAME,
    image: str = IMAGE,
    schedule: str = SCHEDULE,
    mesh_url: str | None = None,
    key_secret: str | None = None,
    mesh_ca: bool = False,
) -> list[Manifest]:
    """A ServiceAccount, Role, RoleBinding and CronJob. Without `apply` they can only plan.

    With `mesh_url`, evidence goes to that mesh, under the `api-key` of the Secret `key_secret`.
    With `mesh_ca`, the mesh's certificate is checked against that Secret's `ca.crt`.
    """
    check_label(name, "name", NAME_CHARACTERS)
    schedule = " ".join(schedule.split())
    if not re.fullmatch(_SCHEDULE, schedule):
        raise ConfigurationError(f"the schedule {schedule!r} is not five cron fields, or @daily")
    objects.check_image(image)
    if (key_secret is not None or mesh_ca) and mesh_url is None:
        raise ConfigurationError("the mesh's Secret and CA are of no use without its URL")
    container = _container(policy, image, apply=apply)
    contents: Manifest = {"containers": [container]}
    secret = name if key_secret is None else key_secret
    if mesh_url is not None:
        container["args"].append("--sink=mesh")
        container["env"] = objects.mesh_variables(mesh_url, secret)
    if mesh_ca:
        source = {"secretName": secret, "items": [{"key": "ca.crt", "path": "ca.crt"}]}
        contents["volumes"] = [{"name": "mesh-ca", "secret": source}]
        container["volumeMounts"] = [{"name": "mesh-ca", "mountPath": CA_FOLDER, "readOnly": True}]
        container["env"].append({"name": CA_VARIABLE, "value": f"{CA_FOLDER}/ca.crt"})

    def manifest(version: str, kind: str, **body: Any) -> Manifest:
        labels = {"app.kubernetes.io/name": NAME, "app.kubernetes.io/instance": name}
        metadata = {"name": name, "namespace": policy.namespace, "labels": labels}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}

    verbs = ["list", "delete"] if apply else ["list"]
    return [
        manifest("v1", "ServiceAccount", automountServiceAccountToken=False),
        manifest(
            f"{RBAC}/v1",
            "Role",
            rules=[{"apiGroups": [""], "resources": ["pods"], "verbs": verbs}],
        ),
        manifest(
            f"{RBAC}/v1",
            "RoleBinding",
            roleRef={"apiGroup": RBAC, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name, "namespace": policy.namespace}],
        ),
        manifest("batch/v1", "CronJob", spec=_cron_job(name, schedule, contents)),
    ]


def _container(policy: Policy, image: str, *, apply: bool) -> Manifest:
    return {
        "name": "reaper",
        "image": image,
        "command": ["capward", "pods", "apply" if apply else "plan"],
        "args": [
            f"--namespace={policy.namespace}",
            f"--selector={policy.selector}",
            f"--min-age={policy.min_age_seconds}s",
            f"--limit={policy.limit}",
            "--in-cluster",
            "--json",
        ],
        "resources": {"requests": {"cpu": "50m", "memory": "96Mi"}, "limits": {"memory": "256Mi"}},
        "securityContext": objects.confined_container(),
    }


def _cron_job(name: str, schedule: str, contents: Manifest) -> Manifest:
    pod = {**objects.confined_pod(name), "restartPolicy": "Never", **contents}
    job = {"backoffLimit": 0, "activeDeadlineSeconds": RUN_SECONDS, "template": {"spec": pod}}
    return {
        "schedule": schedule,
        "concurrencyPolicy": "Forbid",
        "successfulJobsHistoryLimit": 3,
        "failedJobsHistoryLimit": 3,
        "jobTemplate": {"spec": job},
    }
