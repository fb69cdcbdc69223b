"""Single requests to the gateway, over HTTP and gRPC. An outage raises UncheckedError."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Final, TypeVar
from urllib.parse import urlsplit

import httpx

from capward.mesh.connect import tls
from capward.mesh.connect.urls import API_PREFIX
from capward.wire import api_pb2
from capward_cli.doctor.findings import ANSWER_SECONDS, UncheckedError
from capward_cli.doctor.probes import BUSY
from capward_cli.doctor.targets import Target

GRPC_SERVICE: Final = "cordum.v1.CordumApi"
_GRPC_REFUSALS: Final = ("UNAUTHENTICATED", "PERMISSION_DENIED", "NOT_FOUND")

R = TypeVar("R", api_pb2.SubmitJobResponse, api_pb2.GetJobStatusResponse)


class Gateway:
    def __init__(self, target: Target, stack: AsyncExitStack) -> None:
        self._target = target
        self._secure = target.api_url.startswith("https://")
        self._http = httpx.AsyncClient(
            base_url=target.api_url + API_PREFIX,
            timeout=ANSWER_SECONDS,
            trust_env=not tls.is_loopback(urlsplit(target.api_url).hostname or "localhost"),
            verify=self._secure and tls.client_context(target.ca),
        )
        stack.push_async_callback(self._http.aclose)

    @asynccontextmanager
    async def stream(
        self, key: str, request: str, body: Any = None, **query: str
    ) -> AsyncIterator[httpx.Response]:
        """`request` is a method and a path. An empty key or parameter is left out."""
        method, path = request.split()
        headers = {"X-API-Key": key} if key else {}
        params = {name: value for name, value in query.items() if value}
        try:
            async with self._http.stream(
                method, path, json=body, params=params, headers=headers
            ) as response:
                if not response.is_success:
                    await response.aread()
                    code = code_of(response)
                    if not code or code in BUSY:
                        status = code or response.status_code
                        raise UncheckedError(
                            f"the gateway answered {status}. See `capward status`."
                        )
                yield response
        except httpx.HTTPError:
            raise UncheckedError("the gateway did not answer") from None

    async def call(self, key: str, request: str, body: Any = None, **query: str) -> httpx.Response:
        async with self.stream(key, request, body, **query) as response:
            await response.aread()
        return response

    async def read(self, key: str, request: str, body: Any = None, **query: str) -> Any:
        """The answer's JSON, or {} for a refusal."""
        response = await self.call(key, request, body, **query)
        try:
            return response.json() if response.is_success and response.content else {}
        except ValueError:
            raise UncheckedError("the gateway's address leads to something else") from None

    async def grpc(self, key: str, method: str, request: Any, kind: type[R], tenant: str = "") -> R:
        """The answer, which is empty for a refusal."""
        import grpc  # slow to import

        if not (address := self._target.grpc_address):
            raise UncheckedError("no gRPC address is known (--grpc HOST:PORT)")
        # A channel for each call, since gRPC reports the end of an idle one on standard error.
        options = [("grpc.enable_http_proxy", int(self._http.trust_env))]
        if self._secure:
            ca = Path(self._target.ca).read_bytes() if self._target.ca else None
            channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(ca), options)
        else:
            channel = grpc.aio.insecure_channel(address, options)
        metadata = [pair for pair in (("x-api-key", key), ("x-tenant-id", tenant)) if pair[1]]
        try:
            async with channel:
                data: bytes = await channel.unary_unary(f"/{GRPC_SERVICE}/{method}")(
                    request.SerializeToString(), timeout=ANSWER_SECONDS, metadata=metadata
                )
        except grpc.aio.AioRpcError as error:
            if (status := error.code().name) not in _GRPC_REFUSALS:
                raise UncheckedError(f"gRPC at {address} failed with {status}") from None
            data = b""
        return kind.FromString(data)


def code_of(response: httpx.Response) -> str:
    """A refusal's code, or ""."""
    try:
        return "" if response.is_success else str(response.json()["code"])
    except (ValueError, KeyError, TypeError):
        return ""
