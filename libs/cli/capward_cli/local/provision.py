"""Turning a folder's state into what each party is given: files, variables and logins."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import msgspec

from capward.mesh.base.errors import SetupError
from capward.mesh.connect.connection_file import ConnectionFile
from capward.mesh.runtime.settings import SERVICES
from capward_cli.local import nats_config, redis_config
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

    def __post_init__(self) -> None:
        check_addresses("nats", self.nats)
        check_addresses("redis", self.redis)
        if self.sentinels:
            check_addresses("sentinels", self.sentinels)

    @classmethod
    def on_loopback(cls, ports: Ports) -> "Addresses":
        return cls.at(LOOPBACK, ports, tls=False)

    @classmethod
    def at(cls, host: str, ports: Ports, *, tls: bool) -> "Addresses":
        return cls(with_port(host, ports.nats), with_port(host, ports.redis), tls)


def secrets_of(service: str, state: State, servers: Addresses) -> dict[str, str]:
    """The settings that only this service may know, by variable."""
    values = {"CAPWARD_NATS_URL": _nats_url(service, state, servers)}
    if service in redis_config.RULES:
        values["CAPWARD_REDIS_URL"] = _redis_url(service, state, servers)
    if service == "registry":
        values["CAPWARD_API_KEY"] = state.api_key
    if service == "evidence":
        values["CAPWARD_EVIDENCE_KEY"] = state.evidence_key
    if service == "verifier":
        values["CAPWARD_TOKEN_KEY"] = state.token_key
        values["CAPWARD_CALLOUT_KEY"] = state.callout_key if state.worker_identities else ""
        values["CAPWARD_SYSTEM_URL"] = _nats_url(SYSTEM_USER, state, servers)
    return values


def write_files(folder: Folder, state: State, servers: Addresses) -> dict[str, dict[str, str]]:
    """Return each service's `_FILE` variables. The servers must run in the folder itself."""
    folder.save(state)
    for owner in DATA_OWNERS:
        make_private(folder.data(owner))
    nats_store, redis_store = (folder.relative(folder.data(name)) for name in ("nats", "redis"))
    write_secret(folder.nats_config, nats_config.render(state, nats_store))
    write_secret(folder.redis_config, redis_config.render(state.redis, redis_store))
    variables: dict[str, dict[str, str]] = {service: {} for service in SERVICES}
    for service in SERVICES:
        for name, value in secrets_of(service, state, servers).items():
            path = folder.secrets(service) / name.removeprefix("CAPWARD_").lower()
            write_secret(path, value + "\n")
            variables[service][f"{name}_FILE"] = str(path)
    return variables


def with_worker_logins(state: State, *, identities: bool, shared: bool) -> State:
    if not identities and not shared:
        raise SetupError(
            "without the shared login, workers need identities of their own, and so NATS 2.10"
        )
    return msgspec.structs.replace(state, worker_identities=identities, shared_worker_login=shared)


@contextmanager
def prepared(
    folder: Folder, servers: Addresses, *, identities: bool, shared: bool
) -> Iterator[State]:
    """Lock and fill a folder whose processes something else runs. A repeat changes no secret."""
    folder.load()  # refuses another format before a lock file is made
    with folder.lock():
        state = with_worker_logins(folder.load(), identities=identities, shared=shared)
        write_files(folder, state, servers)
        yield state


def logins(
    state: State, ports: Ports, exposure: Exposure = LOCAL, servers: Addresses | None = None
) -> ConnectionFile:
    host = exposure.outside
    servers = servers or Addresses.at(host, ports, tls=exposure.secure)
    return ConnectionFile(
        api_url=f"{'https' if exposure.secure else 'http'}://{with_port(host, ports.http)}",
        api_key=state.api_key,
        worker_identities=state.worker_identities,
        grpc_address=with_port(host, ports.grpc),
        tls_ca=exposure.ca,
        nats={role: _nats_url(role, state, servers) for role in ROLES},
        redis={
            role: _redis_url(role, state, servers) for role in ROLES if role in redis_config.RULES
        },
    )


def _nats_url(user: str, state: State, servers: Addresses) -> str:
    login = f"{user}:{state.nats[user]}@" if user != "worker" or state.shared_worker_login else ""
    scheme = "tls" if servers.tls else "nats"
    return ",".join(f"{scheme}://{login}{node}" for node in servers.nats.split(","))


def _redis_url(user: str, state: State, servers: Addresses) -> str:
    scheme, login = "rediss" if servers.tls else "redis", f"{user}:{state.redis[user]}"
    if servers.sentinels:
        return f"{scheme}+sentinel://{login}@{servers.sentinels}/{PRIMARY_NAME}/0"
    return f"{scheme}://{login}@{servers.redis}/0"
