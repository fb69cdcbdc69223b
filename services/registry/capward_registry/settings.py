"""The registry's settings."""

import msgspec

from capward.mesh.policy.records import Flags, Mode
from capward.mesh.runtime.settings import ServiceSettings


class SeedFlags(msgspec.Struct, frozen=True):
    """The flags of the registry's first start. Their variables have no prefix."""

    schema_enforcement: Mode = Flags().schema_enforcement
    worker_attestation: Mode = Flags().worker_attestation
    worker_readiness_required: bool = Flags().worker_readiness_required

    def as_flags(self) -> Flags:
        return Flags(**msgspec.structs.asdict(self))


class Settings(ServiceSettings, frozen=True):
    api_key: str = ""  # the first admin key, stored on first start
    pools_path: str = ""  # a pools.yaml that fills an empty topic registry
    seed_flags: SeedFlags = SeedFlags()
