"""Refusals as HTTP: the one place where a code gets its status."""

from typing import Final

import msgspec

from capward.errors import Code, Refusal, RefusedError, UnavailableError, Violation
from capward.mesh.runtime.service import Service

RETRY_AFTER_SECONDS: Final = 1

# Any other code says that the input is wrong: 400.
_STATUS: Final[dict[str, int]] = {
    Code.UNAUTHENTICATED: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.CONFLICT: 409,
    Code.LOG_BROKEN: 409,
    Code.SCHEMA_IN_USE: 409,
    Code.DUPLICATE_JOB_ID: 409,
    Code.DUPLICATE_IDEMPOTENCY_KEY: 409,
    Code.PACKET_TOO_LARGE: 413,
    Code.PAYLOAD_TOO_LARGE: 413,
    Code.SCHEMA_TOO_LARGE: 413,
    Code.OVERLOADED: 429,
    Code.INTERNAL_ERROR: 500,
    Code.UNAVAILABLE: 503,
}


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    """The body of every error. `code` and `error_code` are the same stable code."""

    error: str
    status: int
    code: str
    error_code: str
    violations: tuple[Violation, ...] = ()
    job_id: str | None = None

    @classmethod
    def of(cls, refusal: Refusal, job_id: str | None = None) -> "Problem":
        status = _STATUS.get(refusal.code, 400)
        return cls(refusal.message, status, refusal.code, refusal.code, refusal.violations, job_id)

    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": str(RETRY_AFTER_SECONDS)}
        return {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}


class JobRefusedError(RefusedError):
    """The validator's decision, which it has counted and recorded under the job's id."""

    def __init__(self, refusal: Refusal, job_id: str | None) -> None:
        super().__init__(refusal.code, refusal.message, refusal.violations)
        self.job_id = job_id


def problem_for(service: Service, error: Exception, request_id: str = "") -> Problem:
    """Also counts or logs it."""
    if isinstance(error, JobRefusedError):
        return Problem.of(error.refusal, error.job_id)
    if isinstance(error, UnavailableError):
        return Problem.of(Refusal(Code.UNAVAILABLE, f"{error}. Try again shortly."))
    if service.is_outage(error):
        service.log_outage(error)
        message = "the gateway cannot reach NATS or Redis. Try again shortly."
        return Problem.of(Refusal(Code.UNAVAILABLE, message))
    if isinstance(error, RefusedError):
        refusal = error.refusal
    else:
        about = {"request_id": request_id} if request_id else {}
        service.log.error("unexpected error", exc_info=error, **about)
        refusal = Refusal(Code.INTERNAL_ERROR, "the gateway failed; its log says why")
    if refusal.code != Code.NOT_FOUND:  # asking for something that is absent is no fault
        service.refuse(refusal.code)
    return Problem.of(refusal)
