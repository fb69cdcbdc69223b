"""The mesh to examine: its addresses, and the login of each party that is known."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec

from capward.mesh.base.environment import lookup
from capward.mesh.base.errors import SetupError
from capward.mesh.connect import connection_file, logins, tls
from capward.mesh.connect.urls import API_PREFIX
from capward.mesh.runtime.settings import SERVICES
from capward_cli.exits import InputError
from capward_cli.local import redis_config
from capward_cli.local.folder import ROLES, Folder, decode_state
from capward_cli.local.own_servers import at_address

PARTIES: Final = (*ROLES, *SERVICES)
_SCHEMES: Final = {"nats": ("nats", "tls"), "redis": ("redis", "rediss")}


class Target(msgspec.Struct, frozen=True):
    nats: dict[str, str]  # party to URL
    redis: dict[str, str]  # a role's is its REDIS_URL, and a service's is Redis itself
    ca: str = ""  # the file of the CA that TLS URLs are checked against
    api_url: str = ""
    api_key: str = ""
    grpc_address: str = ""
    shared_nats: str = ""  # the passwords of the login `worker`, which the folder always has
    shared_redis: str = ""
    routes: tuple[str, ...] = ()  # where a NATS cluster's nodes reach each other

    def __repr__(self) -> str:
        return "Target(...)"


def find(
    directory: Path | None, nats: Sequence[str], redis: Sequence[str], api: str = "", grpc: str = ""
) -> Target:
    """The addresses and logins in the options, on top of those in the mesh's folder."""
    on_nats, on_redis = _logins("nats", nats), _logins("redis", redis)
    # URLs alone must not draw in a mesh that was not named.
    base = Target({}, {})
    if directory or not (nats or redis or api):
        base = _in_folder(directory or connection_file.default_directory())
    key = base.api_key or (lookup(os.environ, "CAPWARD_API_KEY") if api else "")
    if api and not key:
        raise InputError("--api needs an admin key: set CAPWARD_API_KEY, or give --dir")
    return msgspec.structs.replace(
        base,
        nats=base.nats | on_nats,
        redis=base.redis | on_redis,
        ca=tls.ca_from(os.environ) or base.ca,
        api_url=(api or base.api_url).rstrip("/").removesuffix(API_PREFIX),
        api_key=key.strip(),
        grpc_address=grpc or base.grpc_address,
    )


def _in_folder(directory: Path) -> Target:
    """What cannot be read is left out. Its checks are then shown as not made."""
    known, folder = connection_file.read(directory), Folder(directory)
    nats, redis = dict(known.nats), dict(known.redis)
    for service in SERVICES:
        with suppress(OSError, ValueError, KeyError):
            url = (folder.secrets(service) / "nats_url").read_text().strip()
            # Services may know NATS by a name that only their own network resolves.
            nats[service] = url if "," in url else at_address(url, address_of(nats["publisher"]))
    for service in redis_config.RULES:  # 0.1.0 also wrote a file for the gateway
        with suppress(OSError, ValueError):
            redis[service] = (folder.secrets(service) / "redis_url").read_text().strip()
    shared = "", ""
    with suppress(OSError, SetupError, KeyError):
        state = decode_state(folder.state_file.read_bytes(), folder.state_file)
        shared = state.nats["worker"], state.redis["worker"]
    routes: tuple[str, ...] = ()
    with suppress(OSError, ValueError, KeyError):
        cluster = json.loads(folder.nats_config.with_name("nats-1.conf").read_text())["cluster"]
        routes = (cluster["listen"], *map(address_of, cluster["routes"]))
    gateway = known.api_url, known.api_key, known.grpc_address
    return Target(nats, redis, known.tls_ca, *gateway, *shared, routes)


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


def with_login(url: str, user: str, password: str) -> str:
    return ",".join(
        logins.with_login(each, user, password) for each in each_url(without_login(url))
    )
