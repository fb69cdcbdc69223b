"""The mesh's evidence collector, reached through the gateway: a durable sink and a history."""

from collections.abc import Iterator, Mapping
from typing import Any, Final, Self, TypeVar

import httpx
import msgspec
import tenacity

from capward.errors import RefusedError, UnavailableError
from capward.mesh.connect import tls
from capward.mesh.connect.urls import API_PREFIX, checked_url, find_gateway, gateway_options
from capward_reaper.core.events import Event, canonical
from capward_reaper.core.records import Intent
from capward_reaper.http_client import HttpClient

CONNECT_SECONDS: Final = 3.0
ANSWER_SECONDS: Final = 30.0
PAUSES_SECONDS: Final = (0.2, 1.0)  # between tries; storing an event twice is harmless
PAGE_ITEMS: Final = 500

T = TypeVar("T")


class _Record(msgspec.Struct):
    detail: Intent


class _Page(msgspec.Struct):
    items: list[_Record]
    next_cursor: str | None = None


class _Refusal(msgspec.Struct):
    code: str
    error: str


class Collector(HttpClient):
    """The API key needs the role `recorder` or `admin`. `ca` is the file of a private CA."""

    def __init__(self, url: str, api_key: str, ca: str = "") -> None:
        self._url = checked_url(url, "the mesh's URL").removesuffix(API_PREFIX)
        timeout = httpx.Timeout(ANSWER_SECONDS, connect=CONNECT_SECONDS)
        super().__init__(httpx.Client(**gateway_options(self._url, api_key, ca), timeout=timeout))

    @classmethod
    def discover(cls) -> Self:
        """CAPWARD_URL with CAPWARD_API_KEY, or else the mesh in CAPWARD_DIR or ./.capward."""
        return cls(*find_gateway())

    def store(self, event: Event) -> Mapping[str, Any]:
        body, headers = canonical({"event": event}), {"Content-Type": "application/json"}
        return self._request(
            dict[str, Any], "POST", "/evidence/events", content=body, headers=headers
        )

    def open_intents(self, namespace: str) -> Iterator[Intent]:
        query: dict[str, str | int] = {"kind": "pod", "limit": PAGE_ITEMS}
        while True:
            page = self._request(_Page, "GET", "/evidence/incomplete", params=query)
            yield from (each.detail for each in page.items if each.detail.namespace == namespace)
            if not page.next_cursor:
                return
            if page.next_cursor == query.get("cursor"):
                raise UnavailableError(f"the gateway at {self._url} repeats a page of intents")
            query["cursor"] = page.next_cursor

    def _request(self, record: type[T], method: str, path: str, **request: Any) -> T:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            stop=tenacity.stop_after_attempt(len(PAUSES_SECONDS) + 1),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, (*PAUSES_SECONDS, 0))),
            reraise=True,
        )
        return retrying(lambda: self._request_once(record, method, path, **request))

    def _request_once(self, record: type[T], method: str, path: str, **request: Any) -> T:
        try:
            response = self._client.request(method, path, **request)
        except httpx.HTTPError as error:
            gateway = f"the gateway at {self._url}"
            no_answer = f"{gateway} did not answer ({str(error) or 'timed out'})"
            raise UnavailableError(tls.distrust(error, gateway) or no_answer) from None
        try:
            if response.status_code == httpx.codes.OK:
                return msgspec.json.decode(response.content, type=record)
            refusal = msgspec.json.decode(response.content, type=_Refusal)
        except (msgspec.DecodeError, UnicodeError):
            raise UnavailableError(
                f"{self._url} answered with HTTP {response.status_code}, "
                "but not as a capward gateway does"
            ) from None
        if response.is_server_error:
            raise UnavailableError(refusal.error)
        raise RefusedError(refusal.code, refusal.error)
