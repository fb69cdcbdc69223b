"""The validator's settings."""

from capward.mesh.runtime.settings import (
    EVIDENCE_BYTES,
    MAX_INTAKE,
    Count,
    ServiceSettings,
)


class Settings(ServiceSettings, frozen=True):
    evidence_bytes: Count = EVIDENCE_BYTES
    max_intake: Count = MAX_INTAKE
