"""The ASGI application: each request is identified, parsed, handled and answered here."""

import re
import secrets
from collections.abc import Mapping
from functools import cache
from typing import Any, Final
from urllib.parse import unquote

import msgspec
from litestar import Litestar, Request, Response
from litestar.exceptions import HTTPException
from litestar.handlers import HTTPRouteHandler
from litestar.response import Stream
from litestar.types import ASGIApp, Receive, Scope, Send

from capward.errors import Code, Refusal, RefusedError
from capward.mesh.protocol.names import quoted
from capward_gateway import openapi, pages, parsing
from capward_gateway.access import passes_for, require
from capward_gateway.origins import check_origin, cors_for
from capward_gateway.problems import Problem, problem_for
from capward_gateway.routes import ROUTES
from capward_gateway.routing import PREFIX, Call, Events, Gateway, Route

HttpRequest = Request[Any, Any, Any]

_REQUEST_ID: Final = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_HEADERS: Final = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def create_app(gateway: Gateway, origins: frozenset[str]) -> ASGIApp:
    document = cache(lambda: msgspec.Raw(msgspec.json.encode(openapi.describe(ROUTES))))

    async def health(request: HttpRequest) -> Response[bytes]:
        return _respond(request, 200, {"status": "ok"})

    async def description(request: HttpRequest) -> Response[bytes]:
        return _respond(request, 200, document())

    def refuse(request: HttpRequest, error: Exception) -> Response[bytes]:
        request_id = _request_id(request)
        problem = _problem(gateway, request, error, request_id)
        allow = error.headers if isinstance(error, HTTPException) else None
        headers = {"X-Request-Id": request_id, **problem.headers(), **(allow or {})}
        return _respond(request, problem.status, problem, headers)

    app = Litestar(
        [
            HTTPRouteHandler("/health", http_method="GET")(health),
            HTTPRouteHandler(list(openapi.PATHS), http_method="GET")(description),
            *pages.handlers(),
            *(_endpoint(gateway, origins, route) for route in ROUTES),
        ],
        cors_config=cors_for(origins),
        exception_handlers={Exception: refuse, HTTPException: refuse},
        request_max_body_size=None,  # parsing.read_body has the limit
        openapi_config=None,
        logging_config=None,
        debug=False,
    )

    async def route_undecoded(scope: Scope, receive: Receive, send: Send) -> None:
        # An id may hold an encoded '/', which must not split the path.
        scope["path"] = scope["raw_path"].decode("latin-1")
        await app(scope, receive, send)

    return route_undecoded


def _endpoint(gateway: Gateway, origins: frozenset[str], route: Route) -> HTTPRouteHandler:
    kinds = passes_for(route.method, route.path, route.roles)

    async def handle(request: HttpRequest) -> Response[Any]:
        check_origin(request.headers, origins)
        key = await gateway.keyring.identify(request.headers, stale_ok=route.stale_ok, kinds=kinds)
        require(key, route.roles)
        call = Call(gateway, key, request.headers)
        arguments: dict[str, Any] = {
            name: unquote(text.removeprefix("/")) for name, text in request.path_params.items()
        }
        if route.query:
            arguments["query"] = parsing.parse_query(request.scope["query_string"], route.query)
        if route.body or route.form:
            declared = request.headers.get("content-length", "")
            call.data = await parsing.read_body(
                request.stream(), declared, route.oversized, route.body_bytes
            )
        if route.body:
            arguments["body"] = parsing.parse_body(
                call.data or route.empty_body, route.body, route.malformed
            )
        answer = await route.handler(call, **arguments)
        return _respond(request, 201 if call.created else route.success, answer)

    methods: Any = [route.method]
    return HTTPRouteHandler(PREFIX + route.path, http_method=methods, status_code=200)(handle)


def _request_id(request: HttpRequest) -> str:
    given = request.headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)


def _respond(
    request: HttpRequest, status: int, body: Any, headers: Mapping[str, str] | None = None
) -> Response[Any]:
    headers = {"X-Request-Id": _request_id(request), **_HEADERS, **(headers or {})}
    if isinstance(body, Events):
        unbuffered = {**headers, "X-Accel-Buffering": "no"}  # for nginx
        return Stream(body.frames, media_type="text/event-stream", headers=unbuffered)
    plain = isinstance(body, bytes)
    return Response(
        body if plain else b"" if body is None else msgspec.json.encode(body),
        status_code=status,
        media_type="text/plain" if plain else "application/json",
        headers=headers,
    )


def _problem(gateway: Gateway, request: HttpRequest, error: Exception, request_id: str) -> Problem:
    if isinstance(error, HTTPException):
        refusal = _unrouted(request, error.status_code)
        error = RefusedError(refusal.code, refusal.message)
    return problem_for(gateway.service, error, request_id)


def _unrouted(request: HttpRequest, status: int) -> Refusal:
    """What Litestar itself turned away, a body that the client broke off included."""
    path, advice = quoted(request.scope["path"]), f"The routes are in {openapi.PATHS[0]}."
    if status == 404:
        return Refusal(Code.NOT_FOUND, f"there is no route {path}. {advice}")
    if status == 405:
        return Refusal(Code.METHOD_NOT_ALLOWED, f"{path} does not take this method. {advice}")
    return Refusal(Code.INVALID_REQUEST, "the HTTP request is malformed or incomplete")
