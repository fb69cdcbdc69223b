"""The OpenAPI document, made from the same declarations that the routes are served by."""

import inspect
import re
from collections.abc import Sequence
from typing import Any, Final

import msgspec

from capward import __version__
from capward_gateway.problems import Problem
from capward_gateway.routing import PREFIX, Events, Route

PATHS: Final = (f"{PREFIX}/openapi.json", "/openapi.json")

_PARAMETER: Final = re.compile(r"\{(\w+):\w+\}")
_REFERENCE: Final = "#/components/schemas/{name}"
_TEXTS: Final[dict[Any, str]] = {bytes: "text/plain", Events: "text/event-stream"}
_MEANING: Final = {
    200: "Done.",
    201: "Created.",
    204: "Done.",
    400: "The input is wrong; `code` says how.",
    401: "The API key is missing, unknown or revoked.",
    403: "The key's role does not allow this.",
    404: "It does not exist.",
    409: "It conflicts with what is stored.",
    413: "The body, or the payload or schema in it, is too large.",
    429: "The mesh is overloaded. Try again after `Retry-After` seconds.",
    503: "A service or server did not answer. A write may or may not have been made.",
}


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    kinds = [
        Problem,
        *(kind for route in routes for kind in (route.body, route.form, route.answer) if kind),
    ]
    kinds = [str if kind is Events else kind for kind in kinds]
    found, components = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, dict[str, Any]] = {
        "/health": _open("health", "Whether this gateway process runs."),
        PATHS[0]: _open("openapi", "This document."),
    }
    for route in routes:
        path = PREFIX + _PARAMETER.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "capward", "version": __version__},
        "paths": paths,
        "security": [{"apiKey": []}, {"bearer": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {
                "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
                "bearer": {"type": "http", "scheme": "bearer"},
            },
        },
    }


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def _open(name: str, summary: str) -> dict[str, Any]:
    responses = {"200": {"description": _MEANING[200], **_json({"type": "object"})}}
    return {
        "get": {"operationId": name, "summary": summary, "security": [], "responses": responses}
    }


def _operation(route: Route, schemas: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    summary, _, more = (inspect.getdoc(route.handler) or "").partition("\n\n")
    statuses = {route.success, 401, 403, 503, *route.statuses}
    statuses |= {400} if route.query else set()
    statuses |= {400, 413} if route.body or route.form else set()
    responses: dict[str, Any] = {}
    for status in sorted(statuses):
        answer = Problem if status > 299 else route.answer
        if answer in _TEXTS:
            content: dict[str, Any] = {"content": {_TEXTS[answer]: {"schema": {"type": "string"}}}}
        else:
            content = {} if status == 204 else _json(schemas[answer])
        responses[str(status)] = {"description": _MEANING[status], **content}
    operation = {
        "operationId": route.handler.__name__,
        "tags": [route.handler.__module__.rpartition(".")[2]],
        "summary": summary,
        "description": f"{more}\n\nRoles: {', '.join(route.roles)}.".strip(),
        "parameters": _parameters(route),
        "responses": responses,
    }
    if route.body:
        operation["requestBody"] = {"required": not route.empty_body, **_json(schemas[route.body])}
    if route.form:
        content = {"multipart/form-data": {"schema": schemas[route.form]}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _parameters(route: Route) -> list[dict[str, Any]]:
    text = {"type": "string"}
    query = msgspec.structs.fields(route.query) if route.query else ()
    return [
        *(
            {"name": name, "in": "path", "required": True, "schema": text}
            for name in _PARAMETER.findall(route.path)
        ),
        *(
            {
                "name": field.name,
                "in": "query",
                "required": field.required,
                "schema": msgspec.json.schema(field.type)
                | ({} if field.required else {"default": field.default}),
            }
            for field in query
        ),
        *(
            {"name": name, "in": "header", "description": meaning, "schema": text}
            for name, meaning in route.headers.items()
        ),
    ]
