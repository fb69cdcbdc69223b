"""The API server. Every call raises RefusedError for a 4xx, and else UnavailableError."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final, Generic, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.base.errors import ConfigurationError, check_label
from capward.mesh.edge.placement import Candidate
from capward.mesh.kubernetes.access import Access
from capward_kube import names
from capward_kube.shapes import Metadata, Node, Object

READ_SECONDS: Final = 3.0  # below the webhook's timeoutSeconds
WRITE_SECONDS: Final = 10.0  # a write passes through webhooks
PAGE_SECONDS: Final = 30.0
WATCH_SECONDS: Final = 60  # then it is resumed; a dead connection shows no later than this
PAGE_ITEMS: Final = 500

_CODES: Final = {
    401: Code.UNAUTHENTICATED,
    403: Code.FORBIDDEN,
    404: Code.NOT_FOUND,
    409: Code.CONFLICT,
    429: Code.OVERLOADED,
}
_METADATA_ONLY: Final = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

T = TypeVar("T")


class Page(msgspec.Struct, Generic[T]):
    metadata: Metadata
    items: list[T] | None = None


class _Status(msgspec.Struct):
    message: str = "no Kubernetes status"


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Cluster:
    def __init__(self, find: Callable[[], Access]) -> None:
        self._find = find
        self._way = find()
        try:
            self._http = httpx.AsyncClient(**self._way.client_options("capward-kube"))
        except (ValueError, ImportError, httpx.InvalidURL):
            raise ConfigurationError("the cluster's proxy is not an http or https URL") from None

    async def close(self) -> None:
        await self._http.aclose()

    async def renew_token(self) -> None:
        """The kubelet replaces a service account's token before it expires."""
        if token := (await asyncio.to_thread(self._find)).token:
            self._http.headers["Authorization"] = f"Bearer {token}"

    async def username(self) -> str:
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        review = await self._ask(dict[str, Any], "POST", path, json={})
        return str(review["status"]["userInfo"]["username"])

    async def policy_of(self, namespace: str) -> str:
        """What its label says now, or ""."""
        found = await self._ask(Object, "GET", _inside(namespace))
        return (found.metadata.labels or {}).get(names.POLICY, "")

    async def protected(self) -> list[str]:
        return await self._names("/api/v1/namespaces", {"labelSelector": names.POLICY})

    async def node(self, name: str) -> Candidate:
        return (await self._ask(Node, "GET", f"/api/v1/nodes/{quote(name, safe='')}")).candidate

    async def nodes(self) -> tuple[list[Node], str]:
        """All of them, and the version from which to watch."""
        return await self._list(Page[Node], "/api/v1/nodes", {}, "application/json")

    async def node_changes(self, version: str) -> AsyncIterator[tuple[str, Node]]:
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version}
        with self._failures():
            async with self._http.stream(
                "GET",
                "/api/v1/nodes",
                params=query | {"timeoutSeconds": str(WATCH_SECONDS)},
                timeout=WATCH_SECONDS + READ_SECONDS,
                extensions=self._way.extensions,
            ) as response:
                if not response.is_success:
                    await response.aread()
                    raise _error(response)
                rest = b""
                async for chunk in response.aiter_bytes():  # aiter_lines also splits inside text
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        event = msgspec.json.decode(line, type=_Event)
                        if event.type == "ERROR":
                            raise UnavailableError("the API server ended the watch of Nodes")
                        yield event.type, msgspec.json.decode(event.object, type=Node)

    async def unbound(self, namespace: str) -> list[str]:
        fields = f"spec.schedulerName={names.SCHEDULER},spec.nodeName=,status.phase=Pending"
        return await self._names(f"{_inside(namespace)}/pods", {"fieldSelector": fields})

    async def annotate(self, namespace: str, pod: str, annotations: dict[str, str]) -> None:
        await self._ask(
            Object,
            "PATCH",
            _pod(namespace, pod),
            WRITE_SECONDS,
            json={"metadata": {"annotations": annotations}},
            headers={"Content-Type": "application/merge-patch+json"},
        )

    async def bind(
        self, namespace: str, pod: str, uid: str, node: str, annotations: dict[str, str]
    ) -> None:
        """Sent once. After UnavailableError the Pod may be bound or not."""
        binding = {
            "metadata": {"name": pod, "uid": uid, "annotations": annotations},
            "target": {"kind": "Node", "name": node},
        }
        path = f"{_pod(namespace, pod)}/binding"
        await self._ask(Object, "POST", path, WRITE_SECONDS, json=binding)

    async def _names(self, path: str, query: dict[str, str]) -> list[str]:
        found, _ = await self._list(Page[Object], path, query, _METADATA_ONLY)
        return [each.metadata.name for each in found]

    async def _list(
        self, shape: type[Page[T]], path: str, query: dict[str, str], accept: str
    ) -> tuple[list[T], str]:
        found: list[T] = []
        query, headers = query | {"limit": str(PAGE_ITEMS)}, {"Accept": accept}
        while True:
            page = await self._ask(shape, "GET", path, PAGE_SECONDS, params=query, headers=headers)
            found += page.items or ()
            if not page.metadata.next_page:
                return found, page.metadata.resource_version
            query["continue"] = page.metadata.next_page

    async def _ask(
        self, shape: type[T], method: str, path: str, seconds: float = READ_SECONDS, **request: Any
    ) -> T:
        with self._failures():
            async with asyncio.timeout(seconds):
                response = await self._http.request(
                    method, path, timeout=None, extensions=self._way.extensions, **request
                )
            if not response.is_success:
                raise _error(response)
            return msgspec.json.decode(response.content, type=shape)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        server = f"the API server at {self._way.server}"
        try:
            yield
        except (httpx.HTTPError, OSError) as error:
            cause = str(error) or "timed out"
            raise UnavailableError(f"{server} did not answer ({cause})") from None
        except (msgspec.DecodeError, UnicodeError):
            raise UnavailableError(f"{server} does not answer as Kubernetes does") from None


def _error(response: httpx.Response) -> Exception:
    said, status = _Status(), response.status_code
    with suppress(msgspec.DecodeError, UnicodeError):
        said = msgspec.json.decode(response.content, type=_Status)
    if not response.is_client_error:
        return UnavailableError(f"the API server answered with HTTP {status}: {said.message}")
    return RefusedError(_CODES.get(status, Code.INVALID_REQUEST), said.message)


def _inside(namespace: str) -> str:
    check_label(namespace, "namespace")
    return f"/api/v1/namespaces/{namespace}"


def _pod(namespace: str, name: str) -> str:
    return f"{_inside(namespace)}/pods/{quote(name, safe='')}"
