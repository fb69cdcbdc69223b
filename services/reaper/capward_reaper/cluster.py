"""The Kubernetes adapter: inventory, deletion and credential source for one cluster.

It uses httpx, which sends a request once. lightkube's delete takes no preconditions, and the
official clients resend a DELETE whose connection drops, which hides what the first one did.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, Self
from urllib.parse import quote

import httpx
import msgspec

from capward.errors import CapwardError, Code, RefusedError, UnavailableError
from capward.mesh.base.errors import ConfigurationError, check_label
from capward.mesh.kubernetes import access, kubeconfig
from capward.mesh.kubernetes.access import Access
from capward_reaper import pod_documents
from capward_reaper.core.applying import require_explicit
from capward_reaper.core.records import Answer, Credentials, Outcome, Pod, PodRef
from capward_reaper.http_client import HttpClient

PAGE_PODS: Final = 250
CONNECT_SECONDS: Final = 5.0
ANSWER_SECONDS: Final = 65.0  # the API server gives up at 60

_NOT_SENT: Final = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_REFUSALS: Final = {401: Code.UNAUTHENTICATED, 403: Code.FORBIDDEN, 400: Code.INVALID_REQUEST}


class Cluster(HttpClient):
    """Make one with `in_cluster`, `from_kubeconfig` or, only to plan, `auto`."""

    def __init__(self, source: Access, *, explicit: bool) -> None:
        timeout = httpx.Timeout(ANSWER_SECONDS, connect=CONNECT_SECONDS)
        super().__init__(source.client(httpx.Client, "capward-reaper", timeout=timeout))
        self._access = source
        self._explicit = explicit
        self._token_read_at = time.monotonic()

    @classmethod
    def in_cluster(cls, directory: Path = access.SERVICE_ACCOUNT) -> Self:
        return cls(access.in_cluster(directory), explicit=True)

    @classmethod
    def from_kubeconfig(cls, path: str | Path, context: str) -> Self:
        if not (path and context):
            raise ConfigurationError("name both a kubeconfig and one of its contexts")
        return cls(kubeconfig.load([Path(path)], context), explicit=True)

    @classmethod
    def auto(cls, path: str | Path | None = None, context: str | None = None) -> Self:
        """Take what is not named from the environment. The result refuses to delete."""
        named = path or context is not None or os.environ.get("KUBECONFIG")
        if not named and os.environ.get(access.HOST_VARIABLE):
            return cls(access.in_cluster(access.SERVICE_ACCOUNT), explicit=False)
        paths = [Path(path)] if path else kubeconfig.ambient_files()
        return cls(kubeconfig.load(paths, context), explicit=False)

    @property
    def credentials(self) -> Credentials:
        context = self._access.context
        return Credentials(
            "in_cluster" if context is None else "kubeconfig", context, self._explicit
        )

    def pods(self, namespace: str, selector: str) -> Iterator[Pod]:
        return self._list(namespace, {"labelSelector": selector})

    def find(self, namespace: str, name: str) -> Pod | None:
        """It lists by name, so that the Role needs no `get`."""
        escaped = "".join(f"\\{each}" if each in "\\,=" else each for each in name)
        found = self._list(namespace, {"fieldSelector": f"metadata.name={escaped}"})
        return next((pod for pod in found if pod.name == name), None)

    def delete(self, namespace: str, pod: PodRef) -> Answer:
        require_explicit(self.credentials)
        # Without a name this would delete the collection; without the others, unconditionally.
        if not (pod.name.strip(".") and pod.uid and pod.resource_version):
            return Answer(Outcome.FAILED, "a delete needs a name, a uid and a resource version")
        options = {
            "apiVersion": "v1",
            "kind": "DeleteOptions",
            "preconditions": {"uid": pod.uid, "resourceVersion": pod.resource_version},
        }
        path = f"{_collection(namespace)}/{quote(pod.name, safe='')}"
        try:
            response = self._send("DELETE", path, json=options)
        except _NOT_SENT as error:
            return Answer(Outcome.FAILED, f"not sent: {self._no_answer(error)}", unreachable=True)
        except httpx.HTTPError as error:
            return Answer(Outcome.UNKNOWN, self._no_answer(error))
        return self._answer(response, pod)

    def _answer(self, response: httpx.Response, pod: PodRef) -> Answer:
        status, reply = response.status_code, pod_documents.reply(response.content)
        if response.is_success and reply.kind in ("Pod", "Status"):
            finalizers = ", ".join(reply.metadata.finalizers)
            detail = finalizers and f"it stays until finalized by {finalizers}"
            return Answer(Outcome.DELETED, detail)
        if status == httpx.codes.NOT_FOUND and reply.details.name == pod.name:
            return Answer(Outcome.ALREADY_GONE)
        if status == httpx.codes.CONFLICT and reply.kind == "Status":
            return Answer(Outcome.CHANGED, self._server_message(response))
        # A server error, such as a timeout at etcd or a proxy, may follow a delete that happened.
        outcome = Outcome.FAILED if response.is_client_error else Outcome.UNKNOWN
        return Answer(outcome, self._server_message(response))

    def _list(self, namespace: str, query: dict[str, str]) -> Iterator[Pod]:
        query = query | {"limit": str(PAGE_PODS)}
        while True:
            pods, token = self._page(namespace, query)
            yield from pods
            if not token:
                return
            if token == query.get("continue"):
                raise UnavailableError(f"{self._access.server} repeats a page of Pods")
            query["continue"] = token

    def _page(self, namespace: str, query: dict[str, str]) -> tuple[list[Pod], str]:
        try:
            response = self._send("GET", _collection(namespace), params=query)
        except httpx.HTTPError as error:
            raise UnavailableError(self._no_answer(error)) from None
        failed = f"{self._access.server} did not list the Pods of {namespace}"
        if code := _REFUSALS.get(response.status_code):
            raise RefusedError(code, f"{failed} ({self._server_message(response)})")
        if not response.is_success:
            raise UnavailableError(f"{failed} ({self._server_message(response)})")
        try:
            return pod_documents.page(response.content)
        except (msgspec.DecodeError, UnicodeError):
            raise UnavailableError(f"{failed}: its answer is not a Kubernetes list") from None

    def _send(self, method: str, path: str, **request: Any) -> httpx.Response:
        if time.monotonic() - self._token_read_at >= access.TOKEN_SECONDS:
            with suppress(CapwardError):  # the old token may still be valid; if not, a 401 says so
                self._access.renew_token()
            self._token_read_at = time.monotonic()
        return self._client.request(method, path, **request)

    def _no_answer(self, error: httpx.HTTPError) -> str:
        cause = str(error) or "timed out"
        return f"the API server at {self._access.server} did not answer ({cause})"

    def _server_message(self, response: httpx.Response) -> str:
        message = pod_documents.reply(response.content).message or "no Kubernetes status"
        if self._access.token:
            message = message.replace(self._access.token, "[token]")
        return f"HTTP {response.status_code}: {message}"


def _collection(namespace: str) -> str:
    check_label(namespace, "namespace")
    return f"/api/v1/namespaces/{namespace}/pods"
