"""The dashboard's files. They hold no data, so they need no key."""

import hashlib
from functools import cache
from importlib.resources import files
from typing import Any, Final

from litestar import Request, Response, get
from litestar.exceptions import NotFoundException

_MEDIA: Final = {
    "html": "text/html",
    "js": "text/javascript",
    "css": "text/css",
    "svg": "image/svg+xml",
}
# With no trusted type allowed, the browser itself refuses to turn any string into markup.
_POLICY: Final = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS: Final = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@cache
def _files() -> dict[str, tuple[bytes, str, str]]:
    """By name: the bytes, their media type and their ETag."""
    found = {}
    for file in (files(__package__) / "dashboard").iterdir():
        if media := _MEDIA.get(file.name.rpartition(".")[2]):
            data = file.read_bytes()
            found[file.name] = data, media, f'"{hashlib.sha256(data).hexdigest()[:32]}"'
    return found


@get(["/", "/dashboard/{name:str}"])
async def serve_file(request: Request[Any, Any, Any]) -> Response[bytes]:
    if not (file := _files().get(request.path_params.get("name", "index.html"))):
        raise NotFoundException
    data, media, tag = file
    headers = {**_HEADERS, "ETag": tag}
    if request.headers.get("if-none-match") == tag:
        return Response(b"", status_code=304, media_type=media, headers=headers)
    return Response(data, media_type=media, headers=headers)
