"""One connection's conversation: its login, its transaction, and its commands in order.

Commands that arrive together go to the store together. The login is checked again before each such
call, and nothing more is asked of the store while the peer is behind with reading.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from capward.errors import Code, Refusal, RefusedError
from capward.mesh.base.units import MIB
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward_payloads.operations import Answer, Found, Operation, Write
from capward_payloads.port import commands, resp
from capward_payloads.port.capacity import Capacity
from capward_payloads.port.channel import Channel
from capward_payloads.port.commands import Plan
from capward_payloads.port.logins import Login, Logins
from capward_payloads.port.resp import Error, ProtocolError, Reply
from capward_payloads.scripts import CALL_BYTES
from capward_payloads.store import CALL_OPERATIONS, HOLD_SECONDS, PayloadStore

LOGIN_COMMANDS: Final = 32  # that a connection may send before it has logged in
BATCH_COMMANDS: Final = 256  # of one pipeline, before other connections have a turn
STEP_BYTES: Final = MIB  # read from the store before the replies are sent
ARGUMENT_BYTES: Final = 256  # counted for the objects that an argument becomes
NAME_BYTES: Final = 256  # kept of a connection's name

_NOT_LOGGED_IN: Final = Error("NOAUTH Authentication required.", Code.UNAUTHENTICATED)
ENDED_LOGIN: Final = Refusal(
    Code.UNAUTHENTICATED, "this connection's key or token has been revoked, replaced or has expired"
)
_NOT_IN_TRANSACTIONS: Final = (b"AUTH", b"HELLO", b"CLIENT")


@dataclass(frozen=True)
class Shared:
    """What all sessions of a replica use."""

    service: Service
    registry: RegistryCopy
    store: PayloadStore
    logins: Logins
    capacity: Capacity


class Session:
    def __init__(self, shared: Shared, channel: Channel, number: int) -> None:
        self.login: Login | None = None
        self._shared, self._channel, self._number = shared, channel, number
        self._protocol = 2
        self._name: bytes | None = None
        self._pending: list[Plan] = []
        self._queued: list[Plan] | None = None  # since MULTI
        self._aborted = False
        self._open = True
        self._kept = 0  # bytes of the pending and queued commands, and of their answers
        self._queued_bytes = 0
        self._held = 0  # bytes that `capacity` has counted

    async def run(self, on_login: Callable[[], None]) -> None:
        """Answer commands until the connection should be closed."""
        try:
            allowed = LOGIN_COMMANDS
            while self.login is None and allowed and (command := await self._next()) is not None:
                await self._handle(command)
                allowed -= 1
            if self.login:
                on_login()
                while (command := await self._next()) is not None:
                    await self._handle(command)
            await self._flush()
        except RefusedError as error:
            self.send(error.refusal)
        finally:
            self._log_out()

    def send(self, reply: Error | Refusal) -> None:
        self._shared.service.refuse(reply.code)
        self._channel.write(resp.encode(reply, self._protocol))

    async def _next(self) -> list[bytes] | Refusal | None:
        """The next command, or None after the last. Before it waits, it answers those so far."""
        channel = self._channel
        while self._open and not channel.lost:
            if len(self._pending) >= BATCH_COMMANDS:
                await self._flush()
                await asyncio.sleep(0)
            try:
                command = channel.commands.take(logged_in=self.login is not None)
            except ProtocolError as error:
                self._answer(Error(f"ERR Protocol error: {error}", Code.MALFORMED_PACKET))
                return None
            if command is not None:
                return command
            if self._pending:
                await self._flush()
            elif channel.ended:
                return None
            else:
                self._count_memory()
                await channel.changed()
        return None

    def _answer(self, reply: Reply) -> None:
        if isinstance(reply, Error | Refusal):
            self._shared.service.refuse(reply.code)
        self._pending.append(commands.fixed(reply))

    def _reject(self, reply: Error | Refusal) -> None:
        self._aborted = self._queued is not None
        self._answer(reply)

    async def _handle(self, command: list[bytes] | Refusal) -> None:
        if isinstance(command, Refusal):
            self._reject(command)
            return
        name, arguments = command[0].upper(), command[1:]
        size = sum(map(len, command)) + ARGUMENT_BYTES * len(command)
        self._kept += size
        if name == b"QUIT":
            self._open = False
            self._answer("OK")
        elif self._queued is not None and name in _NOT_IN_TRANSACTIONS:
            self._reject(Error("ERR Command not allowed inside a transaction"))
        elif name in (b"AUTH", b"HELLO"):
            await self._flush()  # earlier commands belong to the earlier login and protocol
            self._answer(await (self._auth if name == b"AUTH" else self._hello)(arguments))
        elif self.login is None:
            self._answer(_NOT_LOGGED_IN)
        elif name in (b"MULTI", b"EXEC", b"DISCARD"):
            await self._transact(name, arguments)
        elif name == b"CLIENT":
            self._answer(self._client(arguments))
        elif isinstance(plan := commands.plan(name, arguments), Error):
            self._reject(plan)
        elif self._queued is None:
            await self._add(plan)
        else:
            self._queued.append(plan)
            self._queued_bytes += size
            self._answer("QUEUED")

    async def _add(self, plan: Plan) -> None:
        """A command with several operations starts a step, so that no step ends within it."""
        if len(plan.operations) > 1 and any(each.operations for each in self._pending):
            kept = self._kept
            await self._flush()
            self._kept = kept  # this command is among it
        self._pending.append(plan)

    async def _transact(self, name: bytes, arguments: list[bytes]) -> None:
        if arguments:
            self._reject(commands.wrong_arity(name))
        elif name == b"MULTI":
            self._answer(
                "OK" if self._queued is None else Error("ERR MULTI calls can not be nested")
            )
            self._queued = self._queued or []
        elif self._queued is None:
            self._answer(Error(f"ERR {name.decode()} without MULTI"))
        else:
            if name == b"DISCARD":
                self._answer("OK")
            elif self._aborted:
                self._answer(Error("EXECABORT Transaction discarded because of previous errors."))
            else:
                await self._add(commands.transaction(self._queued))
            self._queued, self._aborted, self._queued_bytes = None, False, 0

    def _client(self, arguments: list[bytes]) -> Reply:
        match [word.upper() for word in arguments[:1]] + arguments[1:]:
            case [b"SETINFO", _, _]:
                return "OK"
            case [b"SETNAME", name]:
                self._name = name[:NAME_BYTES]
                return "OK"
            case [b"GETNAME"]:
                return self._name
            case [b"ID"]:
                return self._number
        return commands.lacking(b"CLIENT", *arguments[:1])

    async def _hello(self, arguments: list[bytes]) -> Reply:
        if arguments and arguments[0] not in (b"2", b"3"):
            return Error("NOPROTO unsupported protocol version")
        options = arguments[1:]
        while options:
            if options[0].upper() == b"AUTH" and len(options) >= 3:
                if (reply := await self._auth(options[1:3])) != "OK":
                    return reply
                options = options[3:]
            elif options[0].upper() == b"SETNAME" and len(options) >= 2:
                self._name, options = options[1][:NAME_BYTES], options[2:]
            else:
                return Error("ERR Syntax error in HELLO")
        if self.login is None:
            return _NOT_LOGGED_IN
        self._protocol = int(arguments[0]) if arguments else self._protocol
        return {
            b"server": b"capward",
            b"version": commands.REDIS_VERSION,
            b"proto": self._protocol,
            b"id": self._number,
            b"mode": b"standalone",
            b"role": b"master",
            b"modules": [],
        }

    async def _auth(self, arguments: list[bytes]) -> Reply:
        if len(arguments) not in (1, 2):
            return commands.wrong_arity(b"AUTH")
        user, password = [b"default", *arguments][-2:]
        shared = self._shared
        try:
            login = await shared.logins.check(
                user[: resp.LOGIN_BYTES], password[: resp.LOGIN_BYTES]
            )
            if self.login is None or login.holder != self.login.holder:
                shared.capacity.enter(login.holder, shared.registry.authority)
                self._log_out()
        except RefusedError as error:
            return error.refusal
        except Exception as error:
            return self._outage(error)
        self.login = login
        shared.service.counts["port_logins"] += 1
        return "OK"

    def _log_out(self) -> None:
        if self.login:
            self._shared.capacity.hold(self.login.holder, -self._held)
            self._shared.capacity.leave(self.login.holder)
        self.login, self._held = None, 0

    def _outage(self, error: Exception) -> Refusal:
        if not self._shared.service.is_outage(error):
            raise error
        self._shared.service.log_outage(error)
        return Refusal(Code.UNAVAILABLE, f"{str(error) or 'the mesh did not answer'}. Try again.")

    def _count_memory(self) -> None:
        if self.login:
            before, self._held = self._held, self._kept + self._channel.size
            self._shared.capacity.hold(self.login.holder, self._held - before)

    async def _flush(self) -> None:
        """Apply the pending commands and send their replies."""
        plans, self._pending = self._pending, []
        operations = [operation for plan in plans for operation in plan.operations]
        answers: list[Answer] = []
        replies: list[bytes] = []
        done, kept = 0, self._kept
        for plan in plans:
            count = len(plan.operations)
            if len(answers) < count:
                await self._write(replies)
                self._kept = kept
            while len(answers) < count:
                self._count_memory()
                more = await self._apply(operations[done : done + CALL_OPERATIONS])
                self._kept += sum(len(each.data) for each in more if isinstance(each, Found))
                answers += more
                done += len(more)
            replies.append(resp.encode(plan.reply(answers[:count]), self._protocol))
            del answers[:count]
        self._kept = self._queued_bytes
        await self._write(replies)
        self._shared.service.counts["port_commands"] += len(plans)

    async def _write(self, replies: list[bytes]) -> None:
        if replies:
            self._channel.write(b"".join(replies))
            replies.clear()
        while self._channel.blocked:
            self._count_memory()
            await self._channel.changed()

    async def _apply(self, operations: Sequence[Operation]) -> Sequence[Answer]:
        """Answers for the first so many. Raise RefusedError if the login has ended."""
        shared, size = self._shared, 0
        for index, operation in enumerate(operations):
            if (size := size + len(operation.name) + _written(operation)) > CALL_BYTES:
                operations = operations[:index]
                break
        try:
            if not shared.registry.usable:
                async with asyncio.timeout(HOLD_SECONDS):
                    await shared.service.retry_outages(shared.registry.current)
            if not (self.login and self.login.in_force(shared.registry.authority)):
                raise RefusedError(ENDED_LOGIN.code, ENDED_LOGIN.message)
            return await shared.store.apply(self.login.party, operations, STEP_BYTES)
        except RefusedError:
            raise
        except Exception as error:
            refusal = self._outage(error)
            shared.service.refuse(refusal.code, len(operations))
            return [refusal] * len(operations)


def _written(operation: Operation) -> int:
    return len(operation.data) if isinstance(operation, Write) else 0
