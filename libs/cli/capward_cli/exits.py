"""Exit codes, and the one place where an exception becomes one."""

from typing import Any, Final

import msgspec
import typer

from capward.errors import CapwardError, Code, RefusedError, UnavailableError, Violation
from capward.mesh.protocol.documents import DocumentError
from capward_cli import output

DONE: Final = 0
REFUSED: Final = 1  # or not healthy
BAD_USAGE: Final = 2  # or input that was found wrong before anything was sent
UNREACHABLE: Final = 3


class InputError(CapwardError):
    """An argument, a file or a variable is wrong. Nothing was sent."""


class ApiRefusedError(RefusedError):
    """A refusal over HTTP. `body` is the whole answer, with any `job_id`."""

    def __init__(self, code: str, message: str, body: dict[str, Any]) -> None:
        violations = msgspec.convert(body.get("violations", ()), tuple[Violation, ...])
        super().__init__(code, message, violations)
        self.body = body


def report(error: CapwardError | typer.TyperException) -> int:
    """Say what went wrong, with `--json` as an object on standard output. Return the code."""
    code: str
    if isinstance(error, DocumentError):
        status, code, message = BAD_USAGE, error.code, error.message
    elif isinstance(error, RefusedError):
        status, code, message = REFUSED, error.code, error.message
    elif isinstance(error, UnavailableError):
        status, code, message = UNREACHABLE, Code.UNAVAILABLE, str(error)
    else:
        text = error.format_message() if isinstance(error, typer.TyperException) else str(error)
        status, code, message = BAD_USAGE, Code.INVALID_REQUEST, text
    body = error.body if isinstance(error, ApiRefusedError) else {}
    if output.wants_json():
        output.json({**body, "error": message, "code": code, "error_code": code})
    elif message:  # a command without arguments has shown its help already
        output.note(f"{code if status == REFUSED else 'error'}: {message}")
        output.note_violations(body)
        if job_id := body.get("job_id"):
            output.note(f"The refusal is recorded as job {job_id}.")
        if context := getattr(error, "ctx", None):
            output.note(f"See `{context.command_path} --help`.")
    return status
