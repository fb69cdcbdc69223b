"""Which other sites' pages may call the API from a browser."""

import re
from collections.abc import Mapping
from typing import Final

from litestar.config.cors import CORSConfig

from capward.errors import Code, RefusedError
from capward.mesh.base.errors import SetupError
from capward.mesh.protocol.names import quoted

# As a browser writes it: in lower case, and without the scheme's usual port.
_ORIGIN: Final = re.compile(
    r"(?:(http://{host})(?::80)?|(https://{host})(?::443)?|(https?://{host}:[0-9]{{1,5}}))/?".format(
        host=r"(?:[a-z0-9._-]+|\[[0-9a-f:]+\])"
    )
)


def allowed_origins(setting: str) -> frozenset[str]:
    found = set()
    for written in setting.replace(",", " ").split():
        if not (origin := _ORIGIN.fullmatch(written.lower())):
            raise SetupError(
                f"CAPWARD_CORS_ORIGINS: {quoted(written)} is not an origin such as "
                "https://ops.example.com. Name each site, without a path or a wildcard."
            )
        found.add(origin[1] or origin[2] or origin[3])
    return frozenset(found)


def cors_for(origins: frozenset[str]) -> CORSConfig | None:
    if not origins:
        return None
    return CORSConfig(allow_origins=sorted(origins), expose_headers=["Retry-After", "X-Request-Id"])


def check_origin(headers: Mapping[str, str], origins: frozenset[str]) -> None:
    """Refuse what another site's page sends. Programs other than browsers name no origin."""
    origin = headers.get("origin")
    if origin is None or origin in origins:
        return
    site = headers.get("sec-fetch-site")  # browsers send it over HTTPS and to loopback only
    if not (site == "same-origin" if site else origin.partition("://")[2] == headers.get("host")):
        raise RefusedError(
            Code.FORBIDDEN,
            f"pages from {quoted(origin)} may not call this API. Add it to CAPWARD_CORS_ORIGINS.",
        )
