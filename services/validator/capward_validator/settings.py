"""The validator's settings."""

from capward.mesh.runtime.settings import (
    EVIDENCE_BYTES,
    MAX_INTAKE,
    RETENTION_SECONDS,
    Count,
    Seconds,
    ServiceSettings,
)


class Settings(ServiceSettings, frozen=True):
    evidence_bytes: Count = EVIDENCE_BYTES
    retention_seconds: Seconds = RETENTION_SECONDS
    max_intake: Count = MAX_INTAKE
