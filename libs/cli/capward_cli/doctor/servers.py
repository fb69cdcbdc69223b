"""The servers themselves: who gets in, which programs they are, and TLS between them."""

import asyncio
import json
import ssl
from contextlib import suppress
from typing import Any, Final

from capward.errors import Code, UnavailableError
from capward.mesh.connect import logins, tls
from capward.mesh.protocol import nats_version, subjects
from capward.mesh.runtime.settings import SERVICES
from capward_cli.doctor.findings import ANSWER_SECONDS, Check, UncheckedError
from capward_cli.doctor.gateway import Gateway, code_of
from capward_cli.doctor.parties import new_id
from capward_cli.doctor.probes import Connections, NatsUser, RedisUser
from capward_cli.doctor.targets import Target, address_of, each_url, with_login, without_login
from capward_cli.local.clusters import host_and_port
from capward_cli.local.exposure import with_port

NATS_PORT: Final = 4222

Greetings = dict[str, dict[str, Any] | None]  # what each NATS server tells a new connection


async def greetings(target: Target) -> Greetings:
    """Raise UnavailableError if servers were named, and none of them answers."""
    urls = (each for url in target.nats.values() for each in each_url(url))
    addresses = list(dict.fromkeys(map(address_of, urls)))
    found = dict(zip(addresses, await asyncio.gather(*map(_greeting, addresses)), strict=True))
    if found and not any(found.values()):
        raise UnavailableError(
            f"NATS at {','.join(found)} cannot be reached. Start it, or check the address."
        )
    return found


async def _greeting(address: str) -> dict[str, Any] | None:
    has_port = address.rpartition(":")[2].isdigit() and ":" in address
    with suppress(OSError, ValueError):
        line = await _plain_answer(address if has_port else f"{address}:{NATS_PORT}")
        if isinstance(info := json.loads(line.removeprefix(b"INFO ")), dict):
            return info
    return None


async def _plain_answer(address: str, question: bytes = b"") -> bytes:
    async with asyncio.timeout(ANSWER_SECONDS):
        reader, writer = await asyncio.open_connection(*host_and_port(address))
        try:
            writer.write(question)
            return await reader.readline()
        finally:
            writer.close()


class ServerChecks:
    def __init__(self, connections: Connections, gateway: Gateway, greeted: Greetings) -> None:
        self._connections, self._gateway, self._greeted = connections, gateway, greeted
        self._target = connections.target

    async def logins(self, found: Check) -> None:
        target, admitted = self._target, self._connections.admitted
        for server, urls in (("NATS", target.nats), ("Redis", target.redis)):
            if not urls:
                found.unchecked.append(f"no {server} server was named (--{server.lower()} URL)")
        for url in dict.fromkeys(map(without_login, target.nats.values())):
            with found.trying():
                worked = bool(await admitted(NatsUser, "anyone", url))
                found.record("anyone connects to NATS without a login", worked=worked)
                if "tenant-1" in target.nats:  # NATS also refuses while no verifier answers it
                    await self._connections.nats("tenant-1")
        for url, party in {without_login(u): p for p, u in target.redis.items()}.items():
            with found.trying():
                direct = await self._primary(party) if "+sentinel" in url else url
                worked = bool(await admitted(RedisUser, "anyone", direct))
                what = f"anyone connects to {address_of(direct)} without a login"
                found.record(what, worked=worked)
        with found.trying():
            await self._keyless(found)

    async def _keyless(self, found: Check) -> None:
        if not self._target.api_url:
            raise UncheckedError("no gateway was named (--dir, or --api URL)")
        answer = await self._gateway.call("", f"GET /jobs/{new_id()}")
        worked = code_of(answer) != Code.UNAUTHENTICATED
        found.record("anyone uses the gateway without a key", worked=worked)

    async def version(self, found: Check) -> None:
        if not self._greeted:
            raise UncheckedError("no NATS server was named (--nats URL)")
        for address, info in self._greeted.items():
            if info is None:
                found.unchecked.append(f"NATS at {address} cannot be reached")
            else:
                version = str(info.get("version"))
                what = f"NATS at {address} is {version}"
                found.record(what, worked=not nats_version.is_supported(version))

    async def shared_login(self, found: Check) -> None:
        """The folder's password is tried even if nobody is given it: a server may know it."""
        target, connections = self._target, self._connections
        with found.trying():
            worker = await connections.nats("worker")
            if target.shared_nats:
                url = with_login(target.nats["worker"], logins.SHARED_USER, target.shared_nats)
                worker = await connections.admitted(NatsUser, "worker", url) or worker
            worked = await worker.may_subscribe(subjects.worker_jobs(new_id()))
            found.record("one NATS login listens for any worker's jobs", worked=worked)
        with found.trying():
            await connections.redis("worker")
            url = target.redis["worker"]
            shared = logins.login_in(url)[0] in ("", logins.SHARED_USER)
            if target.shared_redis and not shared:
                url = with_login(url, logins.SHARED_USER, target.shared_redis)
                shared = bool(await connections.admitted(RedisUser, "worker", url))
            found.record("workers share a login at their REDIS_URL", worked=shared)

    async def redis(self, found: Check) -> None:
        target, connections = self._target, self._connections
        for role in ("worker", "publisher"):
            with found.trying():
                worked = not await (await connections.redis(role)).is_payload_port()
                found.record(f"the REDIS_URL of {role} names a real Redis", worked=worked)
        service = next((name for name in SERVICES if name in target.redis), "registry")
        url = await self._primary(service)
        outsiders: dict[str, tuple[str, str]] = {
            party: logins.login_in(target.redis[party])
            for party in ("publisher", "worker", "tenant-1")
            if party in target.redis
        }
        if target.shared_redis:
            outsiders["the shared worker login"] = logins.SHARED_USER, target.shared_redis
        for party, login in outsiders.items():
            given = with_login(url, *login) if any(login) else url
            worked = bool(await connections.admitted(RedisUser, party, given))
            found.record(f"{party} logs in to the services' Redis", worked=worked)

    async def _primary(self, service: str) -> str:
        """The URL of the Redis that this service's login works on, without that login."""
        try:
            user = await self._connections.redis(service)
        except UncheckedError as error:
            raise UncheckedError(f"{error}. Run this where the services run.") from None
        url = without_login(self._target.redis[service])
        return f"{url.partition('+')[0]}://{user.primary}" if user.primary else url

    @property
    def has_links(self) -> bool:
        """Whether the mesh has TLS, and servers that talk to each other."""
        urls = [*self._target.nats.values(), *self._target.redis.values()]
        has_tls = any(url.startswith(("tls://", "rediss")) for url in urls)
        return has_tls and (self._is_cluster or any("+sentinel" in url for url in urls))

    @property
    def _is_cluster(self) -> bool:
        return any(info and info.get("cluster") for info in self._greeted.values())

    async def tls(self, found: Check) -> None:
        if self._is_cluster:
            if not self._target.routes:
                found.unchecked.append("the routes' addresses are in the mesh's folder (--dir)")
            for address in self._target.routes:
                with found.trying():
                    await self._try_tls(found, "the NATS route port", address)
        if any("+sentinel" in url for url in self._target.redis.values()):
            await self._replication(found)

    async def _replication(self, found: Check) -> None:
        """A port of Redis has TLS or has not, so it is enough to try the ports that are in use."""
        party = "dispatcher"  # the one service that may ask
        primary = await (await self._connections.redis(party)).run("INFO", "replication")
        entries = primary.values() if isinstance(primary, dict) else ()
        replicas = [with_port(e["ip"], e["port"]) for e in entries if isinstance(e, dict)]
        if not replicas:
            raise UncheckedError("the primary Redis names no replica")
        login = logins.login_in(self._target.redis[party])
        for address in replicas:
            with found.trying():
                if await self._try_tls(found, "the Redis replica", address):
                    url = with_login(f"rediss://{address}", *login)
                    replica = await self._connections.admitted(RedisUser, party, url)
                    info = replica and await replica.run("INFO", "replication")
                    if not isinstance(info, dict) or "master_port" not in info:
                        raise UncheckedError(f"the Redis at {address} names no primary")
                    source = with_port(info["master_host"], info["master_port"])
                    await self._try_tls(found, f"the primary of {address}", source)

    async def _try_tls(self, found: Check, what: str, address: str) -> bool:
        """Closed only if the handshake works, and open only if plain text gets an answer."""
        try:
            async with asyncio.timeout(ANSWER_SECONDS / 2):
                trust = tls.client_context(self._target.ca)
                _, writer = await asyncio.open_connection(*host_and_port(address), ssl=trust)
            writer.transport.abort()
            secure = True
        except ssl.SSLCertVerificationError as error:
            raise UncheckedError(tls.distrust(error, f"{what} at {address}")) from None
        except OSError:
            answer = b""
            with suppress(OSError, ValueError):
                answer = await _plain_answer(address, b"PING\r\n")
            if not answer.startswith((b"INFO", b"+", b"-")):
                raise UncheckedError(
                    f"{what} at {address} cannot be reached. Run this where the servers run."
                ) from None
            secure = False
        found.record(f"{what} at {address} speaks plain text", worked=not secure)
        return secure
