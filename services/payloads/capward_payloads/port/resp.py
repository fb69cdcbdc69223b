"""Reading commands and writing replies in RESP2 and RESP3, without I/O.

hiredis allocates whatever a header declares, and nests arrays. So it is given a command only once
the headers have shown a flat array of strings, within the limits and all here.
"""

import re
from dataclasses import dataclass
from typing import Final, TypeAlias

import hiredis

from capward.errors import CapwardError, Code, Refusal
from capward.mesh.base.units import KIB, MIB
from capward.mesh.protocol import payloads
from capward.mesh.protocol.limits import PAYLOAD_BYTES

LOGIN_ARGUMENTS: Final = 16
LOGIN_BYTES: Final = 4 * KIB  # of a command before the login
ARGUMENTS: Final = 100_000
SKIPPED_BYTES: Final = 512 * MIB  # a value up to this size is read past, to keep the connection

_HEADER: Final = re.compile(rb"([*$])(0|[1-9][0-9]{0,11})\r\n")
_HEADER_START: Final = re.compile(rb"(?:[*$](?:[0-9]{1,12}\r?)?)?")
_FORM: Final = "a command is an array of bulk strings"
_NOT_LOGGED_IN: Final = f"log in before sending a command of more than {LOGIN_BYTES} bytes"
# Client libraries choose an exception, and whether to try again, by an error's first word.
_ERROR_WORDS: Final[dict[str, str]] = {
    Code.FORBIDDEN: "NOPERM",
    Code.STALE_ATTEMPT: "NOPERM",
    Code.UNAUTHENTICATED: "WRONGPASS",
    Code.UNAVAILABLE: "LOADING",
}


class ProtocolError(CapwardError):
    """The start of the next command cannot be found, so the connection must end."""


@dataclass(frozen=True, slots=True)
class Error:
    """An error reply in Redis's own words, with the code under which it is counted."""

    text: str
    code: str = Code.INVALID_REQUEST


# A `str` is a status, such as OK.
Reply: TypeAlias = "bytes | str | int | Error | Refusal | list[Reply] | dict[bytes, Reply] | None"


class CommandReader:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._checked = 0  # bytes of the command at the start of the buffer
        self._missing = 0  # its arguments whose header is yet to come
        self._body = 0  # bytes of the current argument that are yet to come, with their line end
        self._oversize = 0  # the size of an argument for which the command is dropped

    def __len__(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take(self, *, logged_in: bool) -> list[bytes] | Refusal | None:
        """The next command, or why it was dropped. None if it is not all here yet."""
        while True:
            if self._body:
                if not self._pass_body():
                    return None
                if not self._missing:
                    return self._finish()
            if not self._pass_header(logged_in=logged_in):
                return None

    def _pass_header(self, *, logged_in: bool) -> bool:
        header = _HEADER.match(self._buffer, self._checked)
        if header is None:
            if _HEADER_START.fullmatch(self._buffer, self._checked):
                return False
            raise ProtocolError(_FORM)
        number, self._checked = int(header[2]), header.end()
        if header[1] != (b"$" if self._missing else b"*") or not (number or self._missing):
            raise ProtocolError(_FORM)
        if not self._missing:
            if number > (most := ARGUMENTS if logged_in else LOGIN_ARGUMENTS):
                when = "" if logged_in else " before the login"
                raise ProtocolError(f"a command has at most {most} arguments{when}")
            self._missing = number
            return True
        if not logged_in and self._checked + number > LOGIN_BYTES:
            raise ProtocolError(_NOT_LOGGED_IN)
        if number > SKIPPED_BYTES:
            raise ProtocolError(payloads.too_large(number).message)
        if number > PAYLOAD_BYTES:
            self._oversize = number
        self._missing, self._body = self._missing - 1, number + 2
        return True

    def _pass_body(self) -> bool:
        if self._oversize:
            dropped = min(self._body - 2, len(self._buffer) - self._checked)
            del self._buffer[: self._checked + dropped]
            self._checked, self._body = 0, self._body - dropped
        if (end := self._checked + self._body) > len(self._buffer):
            return False
        if not self._buffer.startswith(b"\r\n", end - 2):
            raise ProtocolError("a bulk string is longer than its header says")
        self._checked, self._body = end, 0
        return True

    def _finish(self) -> list[bytes] | Refusal:
        command: list[bytes] | Refusal
        if self._oversize:
            command = payloads.too_large(self._oversize).refusal
        else:
            parser = hiredis.Reader()  # a kept one would keep its largest buffer
            parser.feed(self._buffer, 0, self._checked)  # type: ignore[arg-type]
            command = parser.gets()
        del self._buffer[: self._checked]
        self._checked = self._oversize = 0
        return command


def encode(reply: Reply, protocol: int) -> bytes:
    if isinstance(reply, bytes):
        return b"$%d\r\n%b\r\n" % (len(reply), reply)
    if isinstance(reply, str):
        return b"+%b\r\n" % reply.encode()
    if reply is None:
        return b"_\r\n" if protocol == 3 else b"$-1\r\n"
    if isinstance(reply, int):
        return b":%d\r\n" % reply
    if isinstance(reply, list):
        return b"".join([b"*%d\r\n" % len(reply), *(encode(each, protocol) for each in reply)])
    if isinstance(reply, dict):
        head = b"%%%d\r\n" % len(reply) if protocol == 3 else b"*%d\r\n" % (2 * len(reply))
        return head + b"".join(encode(each, protocol) for pair in reply.items() for each in pair)
    text = (
        reply.text if isinstance(reply, Error) else f"{_ERROR_WORDS.get(reply.code, 'ERR')} {reply}"
    )
    return b"-%b\r\n" % b" ".join(text.encode(errors="replace").splitlines())
