"""Turning a folder's state into what each party is given: files, variables and logins."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import msgspec

from capward.mesh.base.errors import SetupError
from capward.mesh.connect.connection_file import ConnectionFile
from capward.mesh.runtime.settings import SERVICES
from capward_cli.local import redis_config
from capward_cli.local.boundary import Choices
from capward_cli.local.exposure import LOCAL, Exposure, with_port
from capward_cli.local.folder import (
    DATA_OWNERS,
    ROLES,
    SYSTEM_USER,
    Folder,
    State,
    make_private,
    write_secret,
)
from capward_cli.local.ports import LOOPBACK, Ports

PRIMARY_NAME: Final = "capward"  # what Sentinel calls our Redis


def check_addresses(option: str, addresses: str) -> None:
    for address in addresses.split(","):
        found = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", address, re.ASCII)
        if not found or int(found[1]) >= 2**16:
            raise SetupError(f"--{option} must be HOST:PORT, with no scheme or login")


class Addresses(msgspec.Struct, frozen=True):
    """The servers, each as host:port, with commas between the nodes of a cluster."""

    nats: str
    redis: str
    tls: bool = False
    sentinels: str = ""
    payloads: str = ""  # where stock SDKs reach the payloads service
    plain_redis: bool = False  # Redis has no TLS, though the rest has

    def __post_init__(self) -> None:
        check_addresses("nats", self.nats)
        check_addresses("redis", self.redis)
        if self.sentinels:
            check_addresses("sentinels", self.sentinels)
        if "," in self.payloads:
            raise SetupError("--payloads takes one address, which leads to any replica")
        if self.payloads:
            check_addresses("payloads", self.payloads)

    @classmethod
    def on_loopback(cls, ports: Ports) -> "Addresses":
        return cls.at(LOOPBACK, ports, LOCAL)

    @classmethod
    def at(cls, host: str, ports: Ports, exposure: Exposure) -> "Addresses":
        """Those of `capward up`, whose Redis is always on loopback."""
        return cls(
            with_port(host, ports.nats),
            with_port(LOOPBACK, ports.redis),
            exposure.secure,
            payloads=with_port(host, ports.payloads),
            plain_redis=not exposure.generated,
        )


def secrets_of(service: str, state: State, servers: Addresses) -> dict[str, str]:
    """The settings that only this service may know, by variable."""
    values = {"CAPWARD_NATS_URL": _nats_url(service, state, servers)}
    if service in redis_config.RULES:
        values["CAPWARD_REDIS_URL"] = _redis_url(service, state, servers)
    if service == "registry":
        values["CAPWARD_API_KEY"] = state.api_key
        values["CAPWARD_OBSERVE"] = str(state.observe).lower()
        values["CAPWARD_TENANT_ACCOUNTS"] = str(state.tenant_accounts)
    if service == "payloads":
        shared = state.redis["worker"] if state.shared_worker_login else ""
        values["CAPWARD_PUBLISHER_PASSWORD"] = state.redis["publisher"]
        values["CAPWARD_WORKER_PASSWORD"] = shared
    if service == "evidence":
        values["CAPWARD_EVIDENCE_KEY"] = state.evidence_key
    if service == "verifier":
        values["CAPWARD_TOKEN_KEY"] = state.token_key
        values["CAPWARD_CALLOUT_KEY"] = state.callout_key
        values["CAPWARD_SYSTEM_URL"] = _nats_url(SYSTEM_USER, state, servers)
    return values


def write_server_files(folder: Folder, state: State) -> None:
    """The servers must run in the folder itself."""
    from capward_cli.local import nats_config  # slow to import, and `up` has other work first

    nats_store, redis_store = (folder.relative(folder.data(name)) for name in ("nats", "redis"))
    write_secret(folder.nats_config, nats_config.render(state, nats_store))
    write_secret(folder.redis_config, redis_config.render(state.redis, redis_store))


def write_files(folder: Folder, state: State, servers: Addresses) -> None:
    write_service_files(folder, state, servers)
    write_server_files(folder, state)


def write_service_files(
    folder: Folder, state: State, servers: Addresses
) -> dict[str, dict[str, str]]:
    """Save the state too. Return each service's `_FILE` variables."""
    folder.save(state)
    for owner in DATA_OWNERS:
        make_private(folder.data(owner))
    variables: dict[str, dict[str, str]] = {service: {} for service in SERVICES}
    for service in SERVICES:
        for name, value in secrets_of(service, state, servers).items():
            path = folder.secrets(service) / name.removeprefix("CAPWARD_").lower()
            write_secret(path, value + "\n")
            variables[service][f"{name}_FILE"] = str(path)
    return variables


@contextmanager
def prepared(folder: Folder, servers: Addresses, choices: Choices) -> Iterator[State]:
    """Lock and fill a folder whose processes something else runs. A repeat changes no secret."""
    folder.load()  # refuses another format before a lock file is made
    with folder.lock():
        state = choices.applied_to(folder)
        write_files(folder, state, servers)
        yield state


def logins(
    state: State, ports: Ports, exposure: Exposure = LOCAL, servers: Addresses | None = None
) -> ConnectionFile:
    host = exposure.outside
    servers = servers or Addresses.at(host, ports, exposure)
    return ConnectionFile(
        api_url=f"{'https' if exposure.secure else 'http'}://{with_port(host, ports.http)}",
        api_key=state.api_key,
        worker_identities=True,
        grpc_address=with_port(host, ports.grpc),
        tls_ca=exposure.ca,
        nats={role: _nats_url(role, state, servers) for role in ROLES},
        redis={role: _payloads_url(role, state, servers) for role in ("worker", "publisher")},
    )


def _login(user: str, passwords: dict[str, str], state: State) -> str:
    """Without the shared login, each worker puts its own id and token here."""
    return f"{user}:{passwords[user]}@" if user != "worker" or state.shared_worker_login else ""


def _nats_url(user: str, state: State, servers: Addresses) -> str:
    scheme, login = "tls" if servers.tls else "nats", _login(user, state.nats, state)
    return ",".join(f"{scheme}://{login}{node}" for node in servers.nats.split(","))


def _payloads_url(role: str, state: State, servers: Addresses) -> str:
    scheme = "rediss" if servers.tls else "redis"
    return f"{scheme}://{_login(role, state.redis, state)}{servers.payloads}/0"


def _redis_url(service: str, state: State, servers: Addresses) -> str:
    scheme = "rediss" if servers.tls and not servers.plain_redis else "redis"
    login = _login(service, state.redis, state)
    if servers.sentinels:
        return f"{scheme}+sentinel://{login}{servers.sentinels}/{PRIMARY_NAME}/0"
    return f"{scheme}://{login}{servers.redis}/0"
