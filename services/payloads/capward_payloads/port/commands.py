"""What each Redis command asks of the store, and how the answers make its reply."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final, Literal

from capward import __version__
from capward.errors import CapwardError, Refusal
from capward.mesh.base.times import now_ms
from capward_payloads.operations import Answer, Delete, Expire, Found, Operation, Read, Write
from capward_payloads.port.resp import Error, Reply
from capward_payloads.refusals import shown

REDIS_VERSION: Final = b"7.0.0"  # whose forms of the commands these are
LONGEST_MS: Final = 2**48  # of a lifetime, so that Lua's numbers hold its end exactly

_INTEGER: Final = re.compile(rb"-?[0-9]{1,19}")
_UNITS_MS: Final = {b"EX": 1000, b"PX": 1, b"EXAT": 1000, b"PXAT": 1}
_INFO: Final = (
    b"# Server\r\nredis_version:%b\r\nredis_mode:standalone\r\ncapward_version:%b\r\n\r\n"
    b"# Persistence\r\nloading:0\r\n\r\n# Replication\r\nrole:master\r\n"
) % (REDIS_VERSION, __version__.encode())


@dataclass(frozen=True, slots=True)
class Plan:
    """A command's operations, and its reply as a function of their answers."""

    operations: Sequence[Operation]
    reply: Callable[[list[Answer]], Reply]


class _UsageError(CapwardError):
    """A command's arguments are wrong."""


def fixed(reply: Reply) -> Plan:
    return Plan((), lambda _: reply)


def lacking(*words: bytes) -> Error:
    name = shown(b" ".join(word[:32] for word in words))
    return Error(f"ERR unknown command {name}: this is capward's payload port, which lacks it")


def wrong_arity(name: bytes) -> Error:
    return Error(f"ERR wrong number of arguments for {shown(name.lower())} command")


def plan(name: bytes, arguments: list[bytes]) -> Plan | Error:
    """`name` is in upper case."""
    if name not in _COMMANDS:
        return lacking(name)
    fewest, most, planner = _COMMANDS[name]
    if len(arguments) < fewest or (most is not None and len(arguments) > most):
        return wrong_arity(name)
    try:
        return planner(*arguments)
    except _UsageError as error:
        return Error(f"ERR {error}")


def transaction(plans: Sequence[Plan]) -> Plan:
    def reply(answers: list[Answer]) -> Reply:
        rest = iter(answers)
        return [each.reply([next(rest) for _ in each.operations]) for each in plans]

    return Plan([operation for each in plans for operation in each.operations], reply)


def _unless_refused(reply: Callable[[list[Answer]], Reply]) -> Callable[[list[Answer]], Reply]:
    def checked(answers: list[Answer]) -> Reply:
        for answer in answers:
            if isinstance(answer, Refusal):
                return answer
        return reply(answers)

    return checked


def _data(answer: Answer) -> Reply:
    return answer.data if isinstance(answer, Found) else None


_VALUE: Final = _unless_refused(lambda answers: _data(answers[0]))
_VALUES: Final = _unless_refused(lambda answers: [_data(each) for each in answers])
_STORED: Final = _unless_refused(lambda answers: "OK" if answers[0] else None)
_COUNT: Final = _unless_refused(lambda answers: sum(map(bool, answers)))


def _milliseconds(text: bytes, unit_ms: int) -> int:
    if not _INTEGER.fullmatch(text):
        raise _UsageError("value is not an integer or out of range")
    if abs(ms := int(text) * unit_ms) > LONGEST_MS:
        raise _UsageError("invalid expire time")
    return ms


def _lifetime(text: bytes, unit_ms: int) -> int:
    if (ms := _milliseconds(text, unit_ms)) <= 0:
        raise _UsageError("invalid expire time")
    return ms


def _set(name: bytes, data: bytes, *options: bytes) -> Plan:
    only_if: Literal["", "absent", "present"] = ""
    lifetime, keep, wants_old, rest = 0, False, False, iter(options)
    for option in map(bytes.upper, rest):
        if option in (b"NX", b"XX") and not only_if:
            only_if = "absent" if option == b"NX" else "present"
        elif option == b"GET":
            wants_old = True
        elif option == b"KEEPTTL" and not lifetime:
            keep = True
        elif option in _UNITS_MS and not (lifetime or keep):
            lifetime = _lifetime(next(rest, b""), _UNITS_MS[option])
            if option.endswith(b"AT"):
                lifetime = max(lifetime - now_ms(), 1)
        else:
            raise _UsageError("syntax error")
    write = Write(name, data, lifetime, keep, only_if)
    if not wants_old:
        return Plan((write,), _STORED)
    return Plan(
        (Read(name), write), lambda got: got[1] if isinstance(got[1], Refusal) else _data(got[0])
    )


def _set_many(*pairs: bytes) -> Plan:
    if len(pairs) % 2:
        raise _UsageError("wrong number of arguments for 'mset' command")
    return Plan(list(map(Write, pairs[::2], pairs[1::2])), _STORED)


def _set_expiring(unit_ms: int, name: bytes, lifetime: bytes, data: bytes) -> Plan:
    return Plan((Write(name, data, _lifetime(lifetime, unit_ms)),), _STORED)


def _expire(unit_ms: int, name: bytes, lifetime: bytes, *options: bytes) -> Plan:
    conditions = {option.upper().decode(errors="replace") for option in options}
    if not conditions <= {"NX", "XX", "GT", "LT"}:
        raise _UsageError("the options are NX, XX, GT and LT")
    if len(conditions - {"XX"}) > 1 or conditions >= {"NX", "XX"}:
        raise _UsageError("these options are not compatible")
    return Plan((Expire(name, _milliseconds(lifetime, unit_ms), tuple(conditions)),), _COUNT)


def _describe(absent: Reply, present: Callable[[Found], Reply], name: bytes) -> Plan:
    return Plan(
        (Read(name, length=0),),
        _unless_refused(lambda got: present(got[0]) if isinstance(got[0], Found) else absent),
    )


def _seconds_left(found: Found) -> int:
    return -1 if found.lifetime_ms < 0 else (found.lifetime_ms + 500) // 1000


def _select(database: bytes) -> Plan:
    if database != b"0":
        raise _UsageError("DB index is out of range: capward's payload port has only database 0")
    return fixed("OK")


def _delete(*names: bytes) -> Plan:
    return Plan(list(map(Delete, names)), _COUNT)


# The fewest and the most arguments, and the planner. session.py has the commands with a state.
_COMMANDS: Final[dict[bytes, tuple[int, int | None, Callable[..., Plan]]]] = {
    b"GET": (1, 1, lambda name: Plan((Read(name),), _VALUE)),
    b"MGET": (1, None, lambda *names: Plan(list(map(Read, names)), _VALUES)),
    b"SET": (2, None, _set),
    b"MSET": (2, None, _set_many),
    b"SETEX": (3, 3, partial(_set_expiring, 1000)),
    b"PSETEX": (3, 3, partial(_set_expiring, 1)),
    b"SETNX": (2, 2, lambda name, data: Plan((Write(name, data, only_if="absent"),), _COUNT)),
    b"DEL": (1, None, _delete),
    b"UNLINK": (1, None, _delete),
    b"EXISTS": (1, None, lambda *names: Plan([Read(name, length=0) for name in names], _COUNT)),
    b"STRLEN": (1, 1, partial(_describe, 0, lambda found: found.size)),
    b"TYPE": (1, 1, partial(_describe, "none", lambda _: "string")),
    b"TTL": (1, 1, partial(_describe, -2, _seconds_left)),
    b"PTTL": (1, 1, partial(_describe, -2, lambda found: found.lifetime_ms)),
    b"EXPIRE": (2, None, partial(_expire, 1000)),
    b"PEXPIRE": (2, None, partial(_expire, 1)),
    b"PERSIST": (1, 1, lambda name: Plan((Expire(name, None, ("XX",)),), _COUNT)),
    b"PING": (0, 1, lambda text="PONG": fixed(text)),
    b"ECHO": (1, 1, fixed),
    b"SELECT": (1, 1, _select),
    b"INFO": (0, None, lambda *_: fixed(_INFO)),
}
