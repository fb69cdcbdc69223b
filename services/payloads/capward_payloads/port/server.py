"""Accepting connections, and ending them: for want of a login, with their login, or on a stop."""

import asyncio
import socket
import ssl
from functools import partial
from itertools import count
from typing import Final

from capward.errors import Code, Refusal
from capward.mesh.connect import tls
from capward.mesh.runtime.listening import raise_file_limit
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward_payloads.port.capacity import CONNECTIONS, STRANGERS, Capacity, Strangers
from capward_payloads.port.channel import Channel
from capward_payloads.port.logins import Logins
from capward_payloads.port.session import ENDED_LOGIN, Session, Shared
from capward_payloads.settings import Settings
from capward_payloads.store import PayloadStore

CLOSE_SECONDS: Final = 1.0  # for the last replies to leave
REVIEW_SECONDS: Final = 1.0  # between looks for idle connections whose login has ended
RENEW_SECONDS: Final = 40.0  # well within the time for which the verifier notes an own login
OTHER_FILES: Final = 128  # that the process needs beside its connections

Task = asyncio.Task[None]


class PayloadPort:
    def __init__(
        self,
        service: Service[Settings],
        registry: RegistryCopy,
        store: PayloadStore,
        listener: socket.socket,
    ) -> None:
        settings = service.settings
        files = raise_file_limit(CONNECTIONS + STRANGERS + OTHER_FILES) - OTHER_FILES
        strangers = min(STRANGERS, files // 4)
        capacity = Capacity(min(CONNECTIONS, files - strangers))
        self._service, self._listener = service, listener
        self._shared = Shared(service, registry, store, Logins(service, registry), capacity)
        self._strangers = Strangers[Task](strangers)
        self._connections: dict[Task, tuple[Channel, Session]] = {}
        self._tls: ssl.SSLContext | None = None
        if settings.tls_cert:
            self._tls = tls.server_context(settings.tls_cert, settings.tls_key)

    def start(self) -> None:
        self._listener.settimeout(0)
        self._listener.listen(socket.SOMAXCONN)
        accepting = self._service.spawn(self._accept())
        self._service.repeat(self._review, REVIEW_SECONDS)
        self._service.repeat(self._renew, RENEW_SECONDS)
        self._service.on_drain.append(partial(self._drain, accepting))
        self._service.log.info("listening", address=self._listener.getsockname()[:2])

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        for number in count(1):
            try:
                peer, address = await loop.sock_accept(self._listener)
            except OSError as error:  # such as too many open files
                self._service.log_outage(error)
                await asyncio.sleep(0.1)
                continue
            channel = Channel()
            session = Session(self._shared, channel, number)
            task = self._service.spawn(self._serve(peer, channel, session))
            task.add_done_callback(partial(self._forget, peer))
            self._connections[task] = channel, session
            self._service.counts["port_connections"] += 1
            if evicted := self._strangers.add(task, address[0]):
                self._service.refuse(Code.OVERLOADED)
                evicted.cancel()
            await asyncio.sleep(0)  # accepting does not wait while more are queued

    async def _serve(self, peer: socket.socket, channel: Channel, session: Session) -> None:
        loop, seconds = asyncio.get_running_loop(), self._service.settings.login_seconds
        task, transport = asyncio.current_task(), None

        def on_login() -> None:
            if not deadline.expired():
                deadline.reschedule(None)
            if task:
                self._strangers.remove(task)

        try:
            try:
                async with asyncio.timeout(seconds) as deadline:
                    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    transport, _ = await loop.connect_accepted_socket(
                        lambda: channel, peer, ssl=self._tls
                    )
                    await session.run(on_login)
            except TimeoutError:
                if transport:
                    session.send(Refusal(Code.TIMEOUT, f"log in within {seconds:g} s"))
            if transport:
                async with asyncio.timeout(CLOSE_SECONDS):
                    await channel.close()
        except OSError:  # the TLS handshake failed, or the peer did not read its last replies
            if transport is None:
                self._service.refuse(Code.MALFORMED_PACKET)
        except Exception:
            self._service.report_bug()
        finally:
            if transport and not channel.lost:
                transport.abort()

    def _forget(self, peer: socket.socket, task: Task) -> None:
        peer.close()
        self._strangers.remove(task)
        del self._connections[task]

    async def _review(self) -> None:
        """A command checks its login itself. This frees what an idle connection holds."""
        authority = await self._shared.registry.current()
        for task, (channel, session) in self._connections.items():
            if session.login and not session.login.in_force(authority):
                if channel.ended:
                    task.cancel()  # it has had its turn to finish
                else:
                    self._service.refuse(ENDED_LOGIN.code)
                    channel.end()

    async def _renew(self) -> None:
        sessions = (session for _, session in self._connections.values())
        await self._shared.logins.renew(each.login for each in sessions if each.login)

    async def _drain(self, accepting: Task) -> None:
        """Leave new connections to other replicas, and answer the commands that are here."""
        accepting.cancel()
        await asyncio.wait([accepting])
        self._listener.close()
        for channel, _ in self._connections.values():
            channel.end()
        if self._connections:
            await asyncio.wait(self._connections, timeout=CLOSE_SECONDS)
