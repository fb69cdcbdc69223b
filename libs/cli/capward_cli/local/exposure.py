"""Where a mesh listens, and with which certificate."""

import ipaddress
import os
import re
import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final, Self

import msgspec

from capward.mesh.base.errors import SetupError
from capward.mesh.connect import tls
from capward_cli.local.folder import Folder
from capward_cli.local.ports import LOOPBACK

_DNS_NAME: Final = re.compile(r"(?=.{1,253}$)[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)


class Exposure(msgspec.Struct, frozen=True):
    host: str = LOOPBACK  # the address that everything but Redis listens on
    names: tuple[str, ...] = ()  # by which clients reach it
    secure: bool = False
    generated: bool = False  # the folder's own CA signs the certificate
    cert: str = ""
    key: str = ""
    ca: str = ""  # empty for the system's

    @classmethod
    def from_options(
        cls,
        host: str,
        names: list[str] | None,
        cert: Path | None,
        key: Path | None,
        ca: Path | None,
        *,
        secure: bool,
        allow_plaintext: bool,
    ) -> Self:
        """Raises SetupError for options that do not go together. Touches nothing."""
        host = LOOPBACK if host == "localhost" else host
        if not _is_address(host):
            raise SetupError("--host takes an IP address. Give a host name with --name.")
        for name in names or ():
            if not (_is_address(name) or _DNS_NAME.fullmatch(name)):
                raise SetupError(f"--name {name!r} is not a host name or an IP address")
        if bool(cert) != bool(key) or (ca and not cert):
            raise SetupError("--tls-cert and --tls-key go together, and --tls-ca needs both")
        if not (secure or cert or allow_plaintext or tls.is_loopback(host)):
            raise SetupError(
                f"--host {host} is beyond loopback, where passwords, tokens and payloads would "
                "travel unencrypted. Add --tls, or, if something else protects the network, "
                "--allow-plaintext."
            )
        files = (str(path.absolute()) if path else "" for path in (cert, key, ca))
        return cls(host, tuple(names or ()), secure or bool(cert), secure and not cert, *files)

    @property
    def inside(self) -> str:
        """How the mesh's own processes reach it."""
        if self.names and self.secure and not self.generated:
            return self.names[0]  # such a certificate seldom names an address
        address = ipaddress.ip_address(self.host)
        if address.is_unspecified:
            return LOOPBACK if address.version == 4 else "::1"
        return self.host

    @property
    def outside(self) -> str:
        """The host in the URLs that are handed out."""
        return self.names[0] if self.names else self.inside

    def prepare(self, folder: Folder) -> Self:
        """With its files in place. Raises SetupError for what would keep clients out."""
        _check_address(self.host)
        ready = self
        if self.generated:
            from capward_cli.local import certificates  # cryptography is slow to import

            names = [*self.names, self.inside, "localhost", LOOPBACK]
            if not tls.is_loopback(self.host) and _DNS_NAME.fullmatch(socket.gethostname()):
                names.append(socket.gethostname())
            files = certificates.issue(folder.path / "tls", names)
            ready = msgspec.structs.replace(self, **msgspec.structs.asdict(files))
        if ready.secure:
            ready._test_handshake()
        return ready

    def prepare_for(self, folder: Folder, hosts: Iterable[str]) -> Self:
        """With its files in place, for servers on these hosts that somebody else starts."""
        if not self.generated:
            return self
        from capward_cli.local import certificates  # cryptography is slow to import

        names = [*self.names, *hosts, LOOPBACK, "localhost"]
        files = certificates.issue(folder.path / "tls", names, peers=True)
        return msgspec.structs.replace(self, **msgspec.structs.asdict(files))

    def check_files(self) -> None:
        if self.cert:
            tls.server_context(self.cert, self.key)
            tls.client_context(self.ca)

    def seen_from(self, directory: Path) -> Self:
        """Generated files get relative paths, so that the folder can be copied elsewhere."""
        if not self.generated:
            return self
        cert, key, ca = (os.path.relpath(f, directory) for f in (self.cert, self.key, self.ca))
        return msgspec.structs.replace(self, cert=cert, key=key, ca=ca)

    def _test_handshake(self) -> None:
        """Shake hands in memory, so that a fault is told now and not in every log."""
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        server = tls.server_context(self.cert, self.key).wrap_bio(up, down, server_side=True)
        client = tls.client_context(self.ca).wrap_bio(down, up, server_hostname=self.inside)
        try:
            for side in (client, server) * 3:
                with suppress(ssl.SSLWantReadError):
                    side.do_handshake()
        except ssl.SSLError as error:
            cause = getattr(error, "verify_message", error.reason).rstrip(".")
            raise SetupError(
                f"clients would not trust {self.cert} as {self.inside}: {cause}. "
                "Give its CA with --tls-ca, and a host that it names with --name."
            ) from None

    def nats_arguments(self, host: str, port: object) -> list[str]:
        secured = ["--tls", "--tlscert", self.cert, "--tlskey", self.key] if self.secure else []
        return [*secured, "--addr", host, "--port", str(port)]

    def redis_arguments(self, host: str, port: object, *, replicated: bool = False) -> list[str]:
        if not self.secure:
            return ["--bind", host, "--port", str(port)]
        options = ["--tls-cert-file", self.cert, "--tls-key-file", self.key]
        options += ["--tls-auth-clients", "no"]
        if replicated:  # which is also how a Sentinel reaches the servers and its peers
            options += ["--tls-replication", "yes", "--tls-ca-cert-file", self.ca]
        return [*options, "--bind", host, "--port", "0", "--tls-port", str(port)]  # 0: no plain one

    def listener_settings(self) -> dict[str, str]:
        """For the services that clients connect to: the gateway and the payloads service."""
        if self.secure:
            protection = {"CAPWARD_TLS_CERT": self.cert, "CAPWARD_TLS_KEY": self.key}
        else:  # from_options has seen the flag, where one is needed
            protection = {"CAPWARD_ALLOW_PLAINTEXT": "true"}
        return {"CAPWARD_HTTP_HOST": self.host, **protection}


LOCAL: Final = Exposure()


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _check_address(host: str) -> None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError as error:
        raise SetupError(f"--host {host} cannot be listened on: {error.strerror}") from None
