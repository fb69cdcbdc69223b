"""Choosing the loopback ports."""

import errno
import random
import socket
from collections.abc import Callable, Collection
from typing import Final

import msgspec

from capward.mesh.base.errors import SetupError
from capward.mesh.runtime.settings import Port

LOOPBACK: Final = "127.0.0.1"
# Below the ports that systems give to outgoing connections, one of which could otherwise
# take a server's port while it restarts.
SPARE_PORTS: Final = range(15_000, 32_000)
_TRIES: Final = 200


class Ports(msgspec.Struct, frozen=True):
    http: Port = 0  # 0 for any
    nats: Port = 0
    # Stock SDKs know the payloads service as Redis, and `state.json` has its port by that name.
    payloads: Port = msgspec.field(default=0, name="redis")
    grpc: Port = 0
    redis: Port = msgspec.field(default=0, name="private_redis")  # for the services only


STANDARD: Final = Ports(http=8081, nats=4222, payloads=6379, grpc=9080)


def choose(requested: int | None, kept: Ports | None, notify: Callable[[str], None]) -> Ports:
    """An HTTP port that was asked for is binding. Any other that is taken gives way."""
    wanted = kept or (STANDARD if requested is None else Ports())
    chosen: dict[str, int] = {}
    if requested:
        if cause := obstacle(requested):
            raise SetupError(
                f"port {requested} {cause}. Choose another, or pass --port 0 for a free one."
            )
        chosen["http"] = requested
    for name, port in msgspec.structs.asdict(wanted).items():
        if name in chosen:
            continue
        if port and port not in chosen.values() and not obstacle(port):
            chosen[name] = port
            continue
        chosen[name] = free_port([*chosen.values(), *msgspec.structs.astuple(wanted)])
        if port:
            notify(f"port {port} is taken, so {name} uses {chosen[name]}")
    return Ports(**chosen)


def free_port(avoid: Collection[int] = ()) -> int:
    for port in random.SystemRandom().sample(SPARE_PORTS, _TRIES):
        if port not in avoid and not obstacle(port):
            return port
    raise SetupError(f"no port is free on {LOOPBACK}")


def obstacle(port: int) -> str:
    """Why nothing can listen on the port, or ""."""
    # No SO_REUSEPORT: gateways set it, and would share the port with another mesh's.
    # Both addresses: BSD lets a loopback socket shadow one that listens everywhere.
    for host in (LOOPBACK, ""):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((host, port))
            except OSError as error:
                taken = error.errno == errno.EADDRINUSE
                return "is taken" if taken else f"cannot be used ({error.strerror})"
    return ""
