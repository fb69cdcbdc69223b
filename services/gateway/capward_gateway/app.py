"""The Litestar application: the check of key, role and tenant, common headers, error answers."""

import re
import secrets
from typing import Any, Final
from urllib.parse import unquote

from litestar import Litestar, Request, Response, get
from litestar.connection import ASGIConnection
from litestar.datastructures import Headers
from litestar.exceptions import HTTPException
from litestar.handlers import BaseRouteHandler
from litestar.types import ASGIApp, Message, Receive, Scope, Send

from capward.mesh.protocol.names import ALL_TENANTS
from capward_gateway import dashboard_files, openapi
from capward_gateway.access import (
    require,
    require_all_tenants,
    tenant_for,
    tenant_header,
    token_kinds_for,
)
from capward_gateway.calls import AuthenticatedCall, Gateway
from capward_gateway.origins import check_origin, cors_for
from capward_gateway.problems import Problem, from_litestar, problem_for
from capward_gateway.routes import PREFIX, routers

_REQUEST_ID: Final = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_HEADERS: Final = ((b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff"))


def create_app(gateway: Gateway, origins: frozenset[str]) -> ASGIApp:
    async def authorize(
        request: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler
    ) -> None:
        """Guards every route of the API. It runs before any of the body is read."""
        method, headers = request.scope.get("method"), request.headers
        if method == "OPTIONS":  # Litestar's own handler, which only names the methods
            return
        check_origin(headers, origins)
        roles, path = handler.opt["roles"], request.scope["path_template"].removeprefix(PREFIX)
        login = await gateway.authenticator.identify(
            headers,
            stale_ok=handler.opt.get("stale_ok", False),
            kinds=token_kinds_for(str(method), path, roles),
        )
        require(login.key, roles)
        if handler.opt.get("confined"):
            named = request.query_params.getall("tenant", [])
            tenant = tenant_for(login.key, tenant_header(headers), *named)
        else:
            require_all_tenants(login.key)
            tenant = ALL_TENANTS
        request.scope["auth"] = AuthenticatedCall(gateway, *login, tenant, headers)

    def refuse(request: Request[Any, Any, Any], error: Exception) -> Response[Problem]:
        request_id = _request_id(request.headers)
        problem = problem_for(gateway.service, from_litestar(request, error), request_id)
        allow = error.headers if isinstance(error, HTTPException) else None
        headers = {"X-Request-Id": request_id, **problem.headers(), **(allow or {})}
        return Response(problem, status_code=problem.status, headers=headers)

    app = Litestar(
        [
            openapi.health,
            openapi.openapi,
            get("/openapi.json")(openapi.openapi.fn),
            dashboard_files.serve_file,
            *routers(authorize),
        ],
        before_request=_decode_path_parameters,
        before_send=[_add_headers],
        cors_config=cors_for(origins),
        exception_handlers={Exception: refuse},
        openapi_config=None,
        logging_config=None,
        debug=False,
    )

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        # Routing sees the path undecoded: an id may hold an encoded '/', which must not split it.
        scope["path"] = scope["raw_path"].decode("latin-1")
        # A query parameter with an empty value counts as absent.
        pairs = scope["query_string"].split(b"&")
        scope["query_string"] = b"&".join(pair for pair in pairs if pair.partition(b"=")[2])
        await app(scope, receive, send)

    return serve


async def _decode_path_parameters(request: Request[Any, Any, Any]) -> None:
    """Litestar starts a `:path` parameter with a '/', which is no part of the id."""
    request.scope["path_params"] = {
        name: unquote(text.removeprefix("/")) for name, text in request.path_params.items()
    }


async def _add_headers(message: Message, scope: Scope) -> None:
    if message["type"] == "http.response.start":
        request_id = _request_id(Headers.from_scope(scope)).encode()
        own = dict(message["headers"])
        common = ((b"x-request-id", request_id), *_HEADERS)
        message["headers"] = [*message["headers"], *(each for each in common if each[0] not in own)]


def _request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
