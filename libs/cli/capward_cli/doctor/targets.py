"""The mesh to examine: its two servers, and the login of each party that is known."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec

from capward.mesh.connect import connection_file, tls
from capward.mesh.runtime.settings import SERVICES
from capward_cli.exits import InputError
from capward_cli.local.folder import ROLES, Folder
from capward_cli.local.own_servers import at_address

PARTIES: Final = (*ROLES, *SERVICES)
_SCHEMES: Final = {"nats": ("nats", "tls"), "redis": ("redis", "rediss")}


class Target(msgspec.Struct, frozen=True):
    nats: dict[str, str]  # party to URL
    redis: dict[str, str]
    api_url: str = ""
    ca: str = ""  # the file of the CA that TLS URLs are checked against

    def __repr__(self) -> str:
        return "Target(...)"


def find(directory: Path | None, nats: Sequence[str], redis: Sequence[str]) -> Target:
    """The logins in the options, on top of those in the mesh's folder."""
    named = {"nats": _logins("nats", nats), "redis": _logins("redis", redis)}
    if (nats or redis) and not directory:  # URLs alone must not draw in a mesh that was not named
        return Target(named["nats"], named["redis"], ca=tls.ca_from(os.environ))
    directory = directory or connection_file.default_directory()
    logins, folder = connection_file.read(directory), Folder(directory)
    for server, urls in (("nats", dict(logins.nats)), ("redis", dict(logins.redis))):
        # Services may know the server by a name that only their own network resolves.
        for address in [address_of(url) for url in urls.values()][:1]:
            for service in SERVICES:
                with suppress(OSError, ValueError):  # its checks are then shown as not made
                    url = (folder.secrets(service) / f"{server}_url").read_text().strip()
                    urls[service] = url if "," in url else at_address(url, address)
        named[server] = urls | named[server]
    ca = tls.ca_from(os.environ) or logins.tls_ca
    return Target(named["nats"], named["redis"], logins.api_url, ca)


def _logins(server: str, options: Iterable[str]) -> dict[str, str]:
    shared: dict[str, str] = {}
    own: dict[str, str] = {}
    for option in options:
        party, _, url = option.partition("=")
        if party in PARTIES:
            own[party] = _checked(server, url)
        else:
            shared = dict.fromkeys(PARTIES, _checked(server, option))
    return shared | own


def _checked(server: str, url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in _SCHEMES[server] and parts.hostname and parts.port != 0:
            return url
    raise InputError(  # without the text, which may hold a password
        f"--{server} takes one {server}:// URL, bare or as PARTY=URL. "
        f"The parties are {', '.join(PARTIES)}."
    )


def each_url(urls: str) -> list[str]:
    """A NATS cluster has a URL for each node. A Sentinel URL has its commas inside."""
    return re.split(r",(?=\w+://)", urls)


def address_of(url: str) -> str:
    return ",".join(urlsplit(each).netloc.rpartition("@")[2] for each in each_url(url))


def without_login(url: str) -> str:
    if len(nodes := each_url(url)) > 1:
        return ",".join(map(without_login, nodes))
    parts = urlsplit(url)
    query = [pair for pair in parse_qsl(parts.query) if pair[0] not in ("username", "password")]
    return parts._replace(netloc=address_of(url), query=urlencode(query)).geturl()
