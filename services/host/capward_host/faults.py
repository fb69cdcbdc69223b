"""What can go wrong, as values with stable codes. No message holds a file's content."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple


class Code(StrEnum):
    # Refusals: nothing was touched.
    USAGE = "usage"
    UNREADABLE = "unreadable"
    TOO_LARGE = "too_large"
    NOT_JSON = "not_json"
    UNKNOWN_VERSION = "unknown_version"
    UNKNOWN_TYPE = "unknown_type"
    UNKNOWN_FIELD = "unknown_field"
    MISSING_FIELD = "missing_field"
    BAD_VALUE = "bad_value"
    BAD_PATH = "bad_path"
    DUPLICATE = "duplicate"
    UNKNOWN_ID = "unknown_id"
    WRONG_HOST = "wrong_host"
    OLD_SERIAL = "old_serial"
    WRONG_ROOT = "wrong_root"
    STORE_DAMAGED = "store_damaged"
    BUSY = "busy"
    # Failed steps.
    CONFLICT = "conflict"
    NO_PARENT = "no_parent"
    WRONG_ORDER = "wrong_order"
    UNSAFE_LINK = "unsafe_link"
    UNKNOWN_OWNER = "unknown_owner"
    SERVICE_FAILED = "service_failed"
    IO_ERROR = "io_error"


class Fault(NamedTuple):
    code: Code
    message: str
    id: str | None = None  # of the resource
    position: int | None = None  # in `resources`, from 0

    def __str__(self) -> str:
        where = self.id or ("" if self.position is None else f"resources[{self.position}]")
        return f"{self.code}: {f'{where}: ' if where else ''}{self.message}"


class HostError(Exception):
    """The base of the host's exceptions."""


class RefusedError(HostError):
    """Nothing was touched. `serial` is the declaration's, if it had one that could be read."""

    def __init__(self, faults: Iterable[Fault], serial: int | None = None) -> None:
        self.faults = tuple(faults)
        self.serial = serial
        super().__init__(self.faults, serial)


class StepError(HostError):
    """A step cannot be done. `stderr` is another program's text, which stays out of reports."""

    def __init__(self, code: Code, message: str, stderr: str = "") -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.stderr = stderr


def refusal(code: Code, message: str) -> RefusedError:
    return RefusedError([Fault(code, message)])


def quoted(text: str, limit: int = 200) -> str:
    """A user's text, shortened and with control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
