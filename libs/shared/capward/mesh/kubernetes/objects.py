"""The parts that our manifests have in common, and their YAML."""

import io
import re
from collections.abc import Iterable
from typing import Any, Final

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from capward import __version__
from capward.mesh.base.errors import ConfigurationError, check_label
from capward.mesh.connect.urls import checked_url

IMAGE: Final = f"capward:{__version__}"
USER_ID: Final = 10001  # the image's
RBAC: Final = "rbac.authorization.k8s.io"

Manifest = dict[str, Any]


def check_image(image: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w./:@-]*", image, re.ASCII):
        raise ConfigurationError(f"the image {image!r} is not a reference such as host/capward:1")


def mesh_variables(url: str, secret: str) -> list[Manifest]:
    for part in secret.split("."):
        check_label(part, "Secret's name")
    literal = checked_url(url, "the mesh's URL").replace("$", "$$")  # Kubernetes expands $(NAME)
    key = {"secretKeyRef": {"name": secret, "key": "api-key"}}
    return [
        {"name": "CAPWARD_URL", "value": literal},
        {"name": "CAPWARD_API_KEY", "valueFrom": key},
    ]


def confined_container() -> Manifest:
    """With `confined_pod`, this meets the Pod Security Standard `restricted`."""
    return {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }


def confined_pod(service_account: str) -> Manifest:
    return {
        "serviceAccountName": service_account,
        "automountServiceAccountToken": True,
        "enableServiceLinks": False,  # a Service called capward would set CAPWARD_ variables
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "runAsGroup": USER_ID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def to_yaml(manifests: Iterable[Manifest]) -> str:
    """Every string is quoted, since kubectl reads a bare `no` or `1e3` as something else."""
    writer, text = YAML(), io.StringIO()
    writer.width = 1 << 16
    writer.dump_all([_quoted(each) for each in manifests], text)
    return text.getvalue()


def _quoted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _quoted(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_quoted(each) for each in value]
    if isinstance(value, str):
        return (LiteralScalarString if "\n" in value else DoubleQuotedScalarString)(value)
    return value
