"""The projector's settings."""

from capward.mesh.runtime import settings
from capward.mesh.runtime.settings import Count, Seconds, ServiceSettings


class Settings(ServiceSettings, frozen=True):
    liveness_seconds: Seconds = settings.LIVENESS_SECONDS
    forget_seconds: Seconds = 600  # a silent worker leaves the snapshot after this
    snapshot_seconds: Seconds = 5
    max_workers: Count = 20_000  # workers without a credential are not tracked past this
    max_intake: Count = settings.MAX_INTAKE
