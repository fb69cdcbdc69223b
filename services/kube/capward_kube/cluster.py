"""The API server. Every call raises RefusedError for a 4xx, and else UnavailableError."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Final
from urllib.parse import quote

import httpx2
import msgspec
from lightkube import ApiError, AsyncClient, KubeConfig, NotReadyError
from lightkube.config import models
from lightkube.models.core_v1 import ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.authentication_v1 import SelfSubjectReview
from lightkube.resources.core_v1 import Namespace, Node, Pod, PodBinding
from lightkube.types import PatchType

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.base.errors import check_label
from capward.mesh.edge.placement import Candidate
from capward.mesh.kubernetes.access import Access
from capward_kube import names

READ_SECONDS: Final = 3.0  # below the webhook's timeoutSeconds
WRITE_SECONDS: Final = 10.0  # a write passes through webhooks
PAGE_SECONDS: Final = 30.0
WATCH_SECONDS: Final = 60  # then the watch is opened again, in case its connection is dead
PAGE_ITEMS: Final = 500

_CODES: Final = {
    401: Code.UNAUTHENTICATED,
    403: Code.FORBIDDEN,
    404: Code.NOT_FOUND,
    409: Code.CONFLICT,
    429: Code.OVERLOADED,
}


class _Binding(PodBinding):
    """lightkube decodes the answer as this class too, but it is a Status, which has no target."""

    target: ObjectReference | None = None  # type: ignore[assignment]


class _Transport(httpx2.AsyncBaseTransport):
    """Sends lightkube's requests with our TLS settings and token, which it has no option for."""

    def __init__(self, access: Access) -> None:
        self._http = access.client(httpx2.AsyncClient, "capward-kube")

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await self._http.send(request, stream=True)

    async def aclose(self) -> None:
        await self._http.aclose()


class Cluster:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._api = AsyncClient(
            KubeConfig.from_one(cluster=models.Cluster(access.server), user=models.User()),
            transport=_Transport(access),
            timeout=httpx2.Timeout(PAGE_SECONDS, connect=WRITE_SECONDS),
            trust_env=False,
        )

    async def close(self) -> None:
        await self._api.close()

    async def renew_token(self) -> None:
        await asyncio.to_thread(self._access.renew_token)

    async def username(self) -> str:
        async with self._call(READ_SECONDS):
            status = (await self._api.create(SelfSubjectReview())).status
        if not (status and status.userInfo and status.userInfo.username):
            raise UnavailableError("the API server did not say which user kube is")
        return status.userInfo.username

    async def policy_of(self, namespace: str) -> str:
        """The policy that the namespace's label names now, or ""."""
        check_label(namespace, "namespace")
        async with self._call(READ_SECONDS):
            found = await self._api.get(Namespace, namespace)
        return str((_metadata(found).labels or {}).get(names.POLICY, ""))

    async def protected_namespaces(self) -> list[str]:
        async with self._call():
            found = self._api.list(Namespace, labels={names.POLICY: None}, chunk_size=PAGE_ITEMS)
            return [_metadata(each).name or "" async for each in found]

    async def node(self, name: str) -> Candidate:
        async with self._call(READ_SECONDS):
            return _candidate(await self._api.get(Node, quote(name, safe="")))

    async def nodes(self) -> tuple[list[Candidate], str]:
        """Every Node, and the resource version from which to watch them."""
        async with self._call():
            found = self._api.list(Node, chunk_size=PAGE_ITEMS)
            return [_candidate(each) async for each in found], found.resourceVersion

    async def watch_nodes(self, version: str, on_change: Callable[[str, Candidate], None]) -> str:
        """Report changes for WATCH_SECONDS, and return the resource version to resume from."""
        async with self._call():
            with suppress(TimeoutError):
                async with asyncio.timeout(WATCH_SECONDS):
                    async for change, node in self._api.watch(Node, resource_version=version):
                        version = _metadata(node).resourceVersion or ""
                        on_change(change, _candidate(node))
        return version

    async def unbound_pods(self, namespace: str) -> list[str]:
        check_label(namespace, "namespace")
        fields: dict[str, Any] = {"spec.schedulerName": names.SCHEDULER, "spec.nodeName": ""}
        fields["status.phase"] = "Pending"
        async with self._call():
            found = self._api.list(Pod, namespace=namespace, fields=fields, chunk_size=PAGE_ITEMS)
            return [_metadata(each).name or "" async for each in found]

    async def annotate(self, namespace: str, pod: str, annotations: dict[str, str]) -> None:
        change = {"metadata": {"annotations": annotations}}
        async with self._call(WRITE_SECONDS):
            await self._api.patch(Pod, pod, change, namespace=namespace, patch_type=PatchType.MERGE)

    async def bind(
        self, namespace: str, pod: str, uid: str, node: str, annotations: dict[str, str]
    ) -> None:
        """Sent once. After UnavailableError the Pod may be bound or not."""
        check_label(namespace, "namespace")
        binding = _Binding(
            metadata=ObjectMeta(name=pod, uid=uid, annotations=annotations),
            target=ObjectReference(kind="Node", name=node),
        )
        async with self._call(WRITE_SECONDS):
            await self._api.create(binding, quote(pod, safe=""), namespace=namespace)

    @asynccontextmanager
    async def _call(self, seconds: float | None = None) -> AsyncIterator[None]:
        """Limit the time of a call, and turn the library's errors into capward's."""
        server = f"the API server at {self._access.server}"
        try:
            async with asyncio.timeout(seconds):
                yield
        except httpx2.HTTPStatusError as error:
            raise _status_error(error) from None
        except (httpx2.HTTPError, OSError) as error:
            cause = str(error) or "timed out"
            raise UnavailableError(f"{server} did not answer ({cause})") from None
        except (msgspec.DecodeError, UnicodeError, NotReadyError):
            raise UnavailableError(f"{server} does not answer as Kubernetes does") from None


def _status_error(error: httpx2.HTTPStatusError) -> Exception:
    from_kubernetes = isinstance(error, ApiError) and error.status.status == "Failure"
    message = str(error) if from_kubernetes else "no Kubernetes status"  # not a proxy's whole page
    if error.response is None:
        return UnavailableError(f"the API server ended the watch of Nodes: {message}")
    status = error.response.status_code
    if error.response.is_client_error:
        return RefusedError(_CODES.get(status, Code.INVALID_REQUEST), message)
    return UnavailableError(f"the API server answered with HTTP {status}: {message}")


def _metadata(item: Namespace | Node | Pod) -> ObjectMeta:
    return item.metadata or ObjectMeta()


def _candidate(node: Node) -> Candidate:
    metadata, system = _metadata(node), node.status and node.status.nodeInfo
    return Candidate(metadata.name or "", metadata.uid or "", system.bootID if system else "")
