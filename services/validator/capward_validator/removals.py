"""Tenants that are being removed. A job that waited through a removal must not bring one back."""

import time

from capward.errors import Code, Refusal
from capward.mesh.policy.authority import TENANTS, Change
from capward.mesh.protocol.names import quoted
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward_validator.requests import Candidate


class Removals:
    def __init__(self, registry: RegistryCopy) -> None:
        self._registry = registry
        self._under_way: set[str] = set()
        self._ended_at: dict[str, float] = {}
        registry.on_change(self._on_authority)
        self._on_authority(None)

    def _on_authority(self, changes: list[Change] | None) -> None:
        if changes is None or any(change.section == TENANTS for change in changes):
            tenants = self._registry.authority.tenants
            under_way = {name for name, tenant in tenants.items() if tenant.removing}
            self._ended_at |= dict.fromkeys(self._under_way - under_way, time.monotonic())
            self._under_way = under_way

    def refusal(self, job: Candidate) -> Refusal | None:
        ended_at = self._ended_at.get(job.tenant)
        if job.tenant in self._under_way or (ended_at and job.read_at < ended_at):
            return Refusal(Code.FORBIDDEN, f"the tenant {quoted(job.tenant)} is being removed")
        return None
