"""The webhook: structural and identity checks. It does not decide which nodes are allowed."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Final

import msgspec
import structlog

from capward.errors import CapwardError, Refusal
from capward.mesh.protocol.names import quoted
from capward_kube import names
from capward_kube.object_metadata import Object

# What the Pod Security Standard `baseline` lets a container add.
BASELINE_CAPABILITIES: Final = frozenset(
    {"AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD"}
    | {"NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"}
)
SHOWN_REFUSALS: Final = 20

log = structlog.get_logger()


class _Capabilities(msgspec.Struct, frozen=True):
    add: tuple[str, ...] = ()


class _Windows(msgspec.Struct, frozen=True, rename="camel"):
    host_process: bool = False


class _Security(msgspec.Struct, frozen=True, rename="camel"):
    privileged: bool = False
    proc_mount: str = "Default"
    capabilities: _Capabilities = _Capabilities()
    windows_options: _Windows = _Windows()


class _Port(msgspec.Struct, frozen=True, rename="camel"):
    host_port: int = 0


class _Container(msgspec.Struct, frozen=True, rename="camel"):
    name: str = ""
    ports: tuple[_Port, ...] = ()
    security_context: _Security = _Security()


class _Volume(msgspec.Struct, frozen=True, rename="camel"):
    name: str = ""
    host_path: dict[str, Any] | None = None


class _Spec(msgspec.Struct, frozen=True, rename="camel"):
    scheduler_name: str = ""
    node_name: str = ""
    host_network: bool = False
    host_pid: bool = msgspec.field(default=False, name="hostPID")
    host_ipc: bool = msgspec.field(default=False, name="hostIPC")
    security_context: _Security = _Security()
    volumes: tuple[_Volume, ...] = ()
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    ephemeral_containers: tuple[_Container, ...] = ()


class Pod(Object, frozen=True):
    spec: _Spec = _Spec()


class _Resource(msgspec.Struct, frozen=True):
    resource: str


class _User(msgspec.Struct, frozen=True):
    username: str = ""


class _Request(msgspec.Struct, frozen=True, rename="camel"):
    uid: str
    resource: _Resource
    operation: str
    user_info: _User
    namespace: str = ""
    sub_resource: str = ""
    object: msgspec.Raw = msgspec.Raw(b"null")


class Review(msgspec.Struct, frozen=True):
    request: _Request


def host_access(spec: _Spec) -> Iterator[str]:
    shared = {"hostNetwork": spec.host_network, "hostPID": spec.host_pid, "hostIPC": spec.host_ipc}
    yield from (f"spec.{name} is set" for name, is_set in shared.items() if is_set)
    if spec.security_context.windows_options.host_process:
        yield "the Pod is a hostProcess"
    for volume in spec.volumes:
        if volume.host_path is not None:
            yield f"the volume {quoted(volume.name)} is a hostPath"
    for container in (*spec.init_containers, *spec.containers, *spec.ephemeral_containers):
        who, security = f"the container {quoted(container.name)}", container.security_context
        if security.privileged:
            yield f"{who} is privileged"
        if security.windows_options.host_process:
            yield f"{who} is a hostProcess"
        if security.proc_mount != "Default":
            yield f"{who} unmasks /proc"
        if any(port.host_port for port in container.ports):
            yield f"{who} has a hostPort"
        for name in sorted(set(security.capabilities.add) - BASELINE_CAPABILITIES):
            yield f"{who} adds the capability {quoted(name)}"


def tenant_unresolved(namespace: str) -> Refusal:
    return Refusal(
        "TENANT_UNRESOLVED",
        f"the namespace {quoted(namespace)} names no policy in its label {names.POLICY}",
    )


def refusals_of_new_pod(pod: Pod, namespace: str, policy: str) -> Iterator[Refusal]:
    """Every reason to refuse a new Pod, given the policy that its namespace names."""
    if pod.spec.scheduler_name != names.SCHEDULER:
        yield Refusal("SCHEDULER_ROUTE", f"set spec.schedulerName to {names.SCHEDULER}")
    if pod.spec.node_name:
        yield Refusal("NODE_NAME_SET", "spec.nodeName skips the scheduler, so use a nodeSelector")
    yield from (Refusal("HOST_ACCESS", each) for each in host_access(pod.spec))
    labels_and_annotations = (pod.metadata.labels or {}, pod.metadata.annotations or {})
    if not policy:
        yield tenant_unresolved(namespace)
    elif any(each.get(names.POLICY, policy) != policy for each in labels_and_annotations):
        yield Refusal(
            "POLICY_OVERRIDE",
            f"the namespace's policy is {quoted(policy)}, and a Pod cannot name another",
        )


class Webhook:
    """`binder` is the user that the extender binds as."""

    def __init__(
        self, binder: str, policy_of: Callable[[str], Awaitable[str]], counts: Counter[str]
    ) -> None:
        self._counts = counts
        self._binder = binder
        self._policy_of = policy_of

    async def admit(self, review: Review) -> dict[str, Any]:
        request, status = review.request, 403
        try:
            refusals = await self._refusals(request)
        except CapwardError as error:
            cause = f"the namespace cannot be read: {error}"
            status, refusals = 503, [Refusal("TENANT_UNRESOLVED", cause)]
        except msgspec.ValidationError as error:
            refusals = [Refusal("UNEXPECTED_REQUEST", f"this is not a Pod: {error}")]
        response: dict[str, Any] = {"uid": request.uid, "allowed": not refusals}
        self._counts["admission_refused" if refusals else "admission_allowed"] += 1
        if refusals:
            messages = [str(each) for each in refusals[:SHOWN_REFUSALS]]
            if left_out := len(refusals) - len(messages):
                messages.append(f"and {left_out} more")
            response["status"] = {"code": status, "message": "; ".join(messages)}
            log.info(
                "refused",
                namespace=request.namespace,
                user=request.user_info.username,
                codes=sorted({each.code for each in refusals}),
            )
        return {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        }

    async def _refusals(self, request: _Request) -> list[Refusal]:
        match request.operation, request.resource.resource, request.sub_resource:
            case ("CREATE", "pods", "binding") | ("CREATE", "bindings", ""):
                if request.user_info.username == self._binder:
                    return []
                return [Refusal("DIRECT_BINDING", "only capward binds the Pods of this namespace")]
            case "CREATE", "pods", "":
                pod = msgspec.json.decode(request.object, type=Pod)
                policy = await self._policy_of(request.namespace)
                return list(refusals_of_new_pod(pod, request.namespace, policy))
            case "UPDATE", "pods", "ephemeralcontainers":
                # The whole Pod counts: a new container shares whatever the Pod has of the host.
                pod = msgspec.json.decode(request.object, type=Pod)
                return [Refusal("HOST_ACCESS", each) for each in host_access(pod.spec)]
        return [Refusal("UNEXPECTED_REQUEST", "the webhook's rules are not those it ships with")]
