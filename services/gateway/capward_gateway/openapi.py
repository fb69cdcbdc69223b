"""The OpenAPI document: Litestar's, with the roles, errors and record descriptions added."""

import asyncio
from collections.abc import Iterator
from functools import cache
from typing import Any, Final

import msgspec
from litestar import Litestar, Response, get
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import OpenAPIConfig
from litestar.openapi.spec import Components, SecurityScheme

from capward import __version__
from capward_gateway.problems import Problem
from capward_gateway.routes import HANDLERS, PREFIX, routers

PATH: Final = f"{PREFIX}/openapi.json"

_SCHEMAS: Final = "#/components/schemas/"
_MEANING: Final = {
    400: "The input is wrong; `code` says how.",
    401: "The API key is missing, unknown or revoked.",
    403: "The key's role, tenant or topics do not allow this.",
    404: "It does not exist.",
    409: "It conflicts with what is stored.",
    413: "The body, or the payload or schema in it, is too large.",
    429: "The mesh is overloaded, or a quota is spent. Try again after `Retry-After` seconds.",
    503: "A service or server did not answer. A write may or may not have been made.",
}
_TENANT_PARAMETERS: Final = [
    {"name": name, "in": place, "description": meaning, "schema": {"type": "string"}}
    for name, place, meaning in (
        ("X-Tenant-ID", "header", "The tenant to act for. A tenant's key may name only its own."),
        ("tenant", "query", "The same as `X-Tenant-ID`."),
    )
]

_building: Final = asyncio.Lock()


@get("/health", summary="Whether this gateway process runs.")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@get(PATH, summary="This document.")
async def openapi() -> dict[str, Any]:
    async with _building:  # the first call takes a few tenths of a second, and the rest are cached
        return await asyncio.to_thread(describe)


@cache
def describe() -> dict[str, Any]:
    schemes: dict[str, Any] = {
        "apiKey": SecurityScheme("apiKey", name="X-API-Key", security_scheme_in="header"),
        "bearer": SecurityScheme("http", scheme="bearer"),
    }
    config = OpenAPIConfig(
        "capward",
        __version__,
        security=[{name: []} for name in schemes],
        components=Components(security_schemes=schemes),
        operation_id_creator=lambda handler, *_: handler.handler_name,
        use_handler_docstrings=True,
    )
    # This application is never served, because the config makes Litestar add routes of its own.
    app = Litestar([health, openapi, *routers()], openapi_config=config, logging_config=None)
    document = app.openapi_schema.to_schema()
    handlers = {handler.handler_name: handler for handler in HANDLERS}
    for operations in document["paths"].values():
        for operation in operations.values():
            if handler := handlers.get(operation["operationId"]):
                _add_roles_and_errors(operation, handler)
            else:
                operation["security"] = []
    # Litestar's schemas leave out a record's docstring, and that it refuses unknown fields.
    _, document["components"]["schemas"] = msgspec.json.schema_components(
        [Problem, *(kind for handler in HANDLERS for kind in _body_types(handler))],
        ref_template=_SCHEMAS + "{name}",
        schema_hook=lambda _upload: {"type": "string", "format": "binary"},
    )
    return document


def _body_types(handler: HTTPRouteHandler) -> Iterator[Any]:
    signature = handler.parsed_fn_signature
    if data := signature.parameters.get("data"):
        yield data.annotation
    if form := handler.opt.get("form"):
        yield form
    answer = signature.return_type
    yield from answer.args if answer.is_subclass_of(Response) else [answer.annotation]


def _add_roles_and_errors(operation: dict[str, Any], handler: HTTPRouteHandler) -> None:
    operation["summary"], _, more = operation["description"].partition("\n\n")
    confined = operation["x-for-tenants"] = bool(handler.opt.get("confined"))
    reach = (
        "A tenant's key reaches its own tenant." if confined else "The key must be for all tenants."
    )
    operation["description"] = (
        f"{more}\n\nRoles: {', '.join(handler.opt['roles'])}. {reach}".strip()
    )
    if confined:
        operation["parameters"] = [*operation.get("parameters", ()), *_TENANT_PARAMETERS]
    errors = {401, 403, 503, *handler.opt.get("errors", ())}
    if confined or "400" in operation["responses"]:  # Litestar lists it wherever there is input
        errors.add(400)
    if form := handler.opt.get("form"):
        schema = {"schema": {"$ref": _SCHEMAS + form.__name__}}
        operation["requestBody"] = {"content": {"multipart/form-data": schema}}
    if body := operation.get("requestBody"):
        body["required"] = not handler.opt.get("body_optional")
        errors.add(413)
    problem = {"application/json": {"schema": {"$ref": _SCHEMAS + Problem.__name__}}}
    for status in sorted(errors):
        operation["responses"][str(status)] = {"description": _MEANING[status], "content": problem}
