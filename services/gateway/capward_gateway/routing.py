"""How a route is declared. Serving and the OpenAPI document both follow the declaration.

A handler takes the `Call`, then its path parameters by name, and optionally `query` and `body`,
whose annotations say how they are parsed. It returns the answer's body: bytes for plain
text, `Events` for a stream, None for 204, and otherwise a value for JSON.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final, TypeVar, get_type_hints

from redis.asyncio import Redis

from capward.errors import Code, UnavailableError
from capward.mesh.api.commands import Command
from capward.mesh.policy.records import ApiKey
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.mesh.transport.bus import REQUEST_SECONDS
from capward_gateway.access import Keyring, Roles
from capward_gateway.feed import Feed
from capward_gateway.parsing import BODY_BYTES
from capward_gateway.settings import Settings

R = TypeVar("R")
H = TypeVar("H", bound=Callable[..., Awaitable[Any]])

PREFIX: Final = "/api/v1"
LARGE_SECONDS: Final = 60.0  # for a change that may hold thousands of records


@dataclass(frozen=True)
class Gateway:
    service: Service[Settings]
    registry: RegistryCopy
    redis: Redis
    keyring: Keyring
    feed: Feed


@dataclass(frozen=True)
class Events:
    """Server-sent events, as whole frames."""

    frames: AsyncIterator[bytes]


@dataclass
class Call:
    """One authenticated request."""

    gateway: Gateway
    key: ApiKey
    headers: Mapping[str, str]
    data: bytes = b""
    created: bool = False  # set by a handler to answer 201

    @property
    def actor(self) -> str:
        return f"key:{self.key.name}"

    async def ask(self, command: Command[R], seconds: float = REQUEST_SECONDS) -> R:
        return await self.gateway.service.bus.ask(command, seconds)

    async def if_answered(self, command: Command[R], seconds: float) -> R | None:
        try:
            return await self.ask(command, seconds)
        except UnavailableError:
            return None


@dataclass(frozen=True)
class Route:
    method: str
    path: str  # under PREFIX, in Litestar's notation
    roles: Roles
    handler: Callable[..., Awaitable[Any]]
    query: Any
    body: Any
    answer: Any
    success: int
    statuses: tuple[int, ...]  # those that the rest of the declaration does not imply
    headers: Mapping[str, str]  # those that the handler reads, with their descriptions
    malformed: Code  # for a body that is not JSON
    oversized: Code
    stale_ok: bool  # served on the last known keys while the registry is down
    body_bytes: int
    empty_body: bytes  # what no body at all stands for
    form: Any  # the fields of a multipart body, which the handler parses from `Call.data`


class Routes(list[Route]):
    def add(
        self,
        method: str,
        path: str,
        roles: Roles,
        *statuses: int,
        success: int = 200,
        headers: Mapping[str, str] | None = None,
        malformed: Code = Code.INVALID_REQUEST,
        oversized: Code = Code.PAYLOAD_TOO_LARGE,
        stale_ok: bool = False,
        body_bytes: int = BODY_BYTES,
        form: Any = None,
        body_optional: bool = False,
    ) -> Callable[[H], H]:
        def declare(handler: H) -> H:
            hints = get_type_hints(handler)
            self.append(
                Route(
                    method,
                    path,
                    roles,
                    handler,
                    hints.get("query"),
                    hints.get("body"),
                    hints["return"],
                    204 if hints["return"] is type(None) else success,
                    statuses,
                    headers or {},
                    malformed,
                    oversized,
                    stale_ok,
                    body_bytes,
                    b"{}" if body_optional else b"",
                    form,
                )
            )
            return handler

        return declare
