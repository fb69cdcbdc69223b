"""Where a worker or a client finds NATS, and as whom it logs in."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Final
from urllib.parse import quote, unquote, urlsplit

import msgspec

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.base.environment import lookup
from capward.mesh.connect import connection_file, tls
from capward.mesh.protocol import subjects
from capward.mesh.protocol.names import from_nats_user, nats_user

SHARED_USER: Final = "worker"
OPERATOR_USER: Final = "publisher"


class Logins(msgspec.Struct, frozen=True):
    nats: str
    ca: str = ""  # the file that a tls:// server is checked against

    def __repr__(self) -> str:
        return "Logins(...)"

    @classmethod
    def find(
        cls, role: str, nats: str | None, environment: Mapping[str, str] = os.environ
    ) -> "Logins":
        """What is given; else NATS_URL; else the role's login in a local mesh."""
        nats, ca = nats or lookup(environment, "NATS_URL"), tls.ca_from(environment)
        local = _local_mesh(environment)
        if nats:
            is_local = local and _address(nats) == _address(local.nats.get(role, ""))
            return cls(nats, ca or (local.tls_ca if local and is_local else ""))
        folder = connection_file.default_directory(environment)
        if not (folder / connection_file.FILE_NAME).exists():
            raise UnavailableError(
                f"NATS_URL is not set, and no mesh is running in {folder}. "
                f"Start one with `capward up`, or see `capward env --role {role}`."
            )
        local = connection_file.read(folder)
        return cls(local.nats[role], ca or local.tls_ca)


def _local_mesh(environment: Mapping[str, str]) -> connection_file.ConnectionFile | None:
    with suppress(UnavailableError):
        return connection_file.read(connection_file.default_directory(environment))
    return None


def _address(url: str) -> str:
    return url.rpartition("@")[2].rpartition("://")[2]


def login_in(url: str) -> tuple[str, str]:
    """The user and password in a URL, or in the first of several."""
    with suppress(ValueError):
        parts = urlsplit(url.partition(",")[0])
        return unquote(parts.username or ""), unquote(parts.password or "")
    return "", ""


def with_login(url: str, user: str, password: str) -> str:
    """In place of any that it has."""
    parts = urlsplit(url)
    login = f"{quote(user, safe='')}:{quote(password, safe='')}"
    return parts._replace(netloc=f"{login}@{parts.netloc.rpartition('@')[2]}").geturl()


def for_client(
    nats_url: str | None,
    api_key: str | None,
    log: logging.Logger,
    environment: Mapping[str, str] = os.environ,
) -> tuple[Logins, dict[str, str]]:
    """The server, and the options for NATS that replace any login in its URL.

    The first of these counts: `api_key`, a login in the URL, CAPWARD_API_KEY, the local mesh's.
    """
    logins = Logins.find(OPERATOR_USER, nats_url, environment)
    if api_key is not None:
        return logins, _key_login(api_key)
    key, local = lookup(environment, "CAPWARD_API_KEY"), _local_mesh(environment)
    is_operators = local is not None and key == local.api_key
    if not (nats_url or lookup(environment, "NATS_URL")):
        return logins, _key_login(key) if key and not is_operators else {}
    user, password = login_in(logins.nats)
    if not user:
        return logins, _key_login(key) if key else {}
    if key and not is_operators and user == OPERATOR_USER:
        log.warning(
            "CAPWARD_API_KEY is not used: the NATS URL holds the operator's login, which acts for "
            "all tenants. To use the key, pass it as api_key or take that login out of the URL."
        )
    # nats-py does not unquote a URL's login, and a key's name may have '@' or '+'.
    is_quoted = password and not logins.nats.partition("://")[2].startswith(f"{user}:")
    return logins, {"user": user, "password": password} if is_quoted else {}


def _key_login(key: str) -> dict[str, str]:
    name, _, secret = key.strip().rpartition(":")
    if not secret:
        raise RefusedError(Code.UNAUTHENTICATED, "the API key is empty")
    return {"user": nats_user(name), "password": secret} if name else {"token": secret}


def for_worker(nats_url: str, worker_id: str, token: str) -> dict[str, str]:
    """The options for NATS with which a worker logs in as itself; none if the URL names another."""
    user, password = login_in(nats_url)
    is_another = from_nats_user(user) != worker_id or user == SHARED_USER
    if user and (is_another or token not in ("", password)):
        return {}
    if not (token := token or password):
        return {}
    inbox = subjects.worker_inbox(worker_id)
    return {"user": nats_user(worker_id), "password": token, "inbox_prefix": inbox}
