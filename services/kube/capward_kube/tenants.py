"""One protected namespace: its policy, and who may run Pods in it."""

import re
from collections.abc import Sequence

from capward.mesh.base.errors import ConfigurationError, check_label
from capward.mesh.kubernetes.objects import RBAC, Manifest
from capward.mesh.protocol.names import quoted
from capward_kube import manifests, names
from capward_kube.manifests import BINDER_ROLE, HOME, KUBE, TENANT_ROLE, account, grant


def render(
    namespace: str,
    policy: str,
    *,
    users: Sequence[str] = (),
    groups: Sequence[str] = (),
    home: str = HOME,
) -> list[Manifest]:
    manifests.check_namespace(namespace)
    check_label(home, "namespace")
    if namespace == home:
        raise ConfigurationError(f"the namespace {home} is where capward runs. Choose another.")
    if not re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", policy, re.ASCII):
        raise ConfigurationError(
            f"the policy {quoted(policy)} cannot be a label's value: up to 63 letters and digits, "
            "with '-', '_' or '.' between them"
        )
    for name in (*users, *groups):
        if not (name and name.isprintable() and name == name.strip()):
            raise ConfigurationError(f"{quoted(name)} is not the name of a user or a group")
    subjects = [
        {"apiGroup": RBAC, "kind": kind, "name": name}
        for kind, given in (("User", users), ("Group", groups))
        for name in dict.fromkeys(given)
    ]
    return [
        manifests.manifest("v1", "Namespace", namespace, labels={names.POLICY: policy}),
        grant(BINDER_ROLE, BINDER_ROLE, [account(KUBE, home)], namespace),
        *([grant(TENANT_ROLE, TENANT_ROLE, subjects, namespace)] if subjects else []),
    ]
