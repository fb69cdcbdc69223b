"""Watching the intake streams fill.

A full stream silently drops what is published to it. The usual cause is that its reader is down,
so the projector, which reads none of them, does the watching.
"""

import time
from collections.abc import Callable
from typing import Final

from capward.mesh.api.projector import IntakeFill, ReadIntakes
from capward.mesh.protocol import subjects
from capward.mesh.protocol.names import quoted
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.mesh.transport import streams
from capward.mesh.transport.bus import JetStreamError
from capward.mesh.transport.streams import Stream
from capward_projector.settings import Settings

WATCH_SECONDS: Final = 1.0
ALERT_SECONDS: Final = 10.0  # between repeats, unless it has become critical
WARNING_SHARE: Final = 0.4  # the validator refuses jobs from 0.7 of the bytes
CRITICAL_SHARE: Final = 0.8
ALERT_CODE: Final = "intake_filling"
INTAKES: Final = {
    stream.name.removeprefix("CAPWARD_").lower(): stream for stream in streams.WORK_QUEUES
}


class IntakeWatch:
    def __init__(
        self, service: Service[Settings], registry: RegistryCopy, leading: Callable[[], bool]
    ) -> None:
        self._registry = registry
        self._service = service
        self._leading = leading
        self._fills: dict[str, IntakeFill] = {}
        self._largest: dict[Stream, str] = {}  # the subject with the most packets
        self._alerted: dict[str, tuple[float, bool]] = {}  # when, and whether as critical

    async def read(self, _: ReadIntakes) -> dict[str, IntakeFill]:
        return self._fills

    async def check(self) -> None:
        fills = {}
        try:
            for name, stream in INTAKES.items():
                if fill := await self._measure(stream):
                    fills[name] = fill
        finally:
            self._fills = fills  # an old reading must not pass for a current one
        for name, fill in fills.items():
            if fill.share >= WARNING_SHARE and self._leading():
                await self._alert(name, fill)

    async def _measure(self, stream: Stream) -> IntakeFill | None:
        try:
            info = await streams.info_of(self._service.bus, stream)
        except JetStreamError:  # its reader has not created it yet
            return None
        messages, used = info.state.messages, info.state.bytes
        limit = info.config.max_bytes or -1  # an operator may have changed it
        share = max(0.0, used / limit)
        if waiting := info.state.subjects:
            self._largest[stream] = max(waiting, key=waiting.__getitem__)
            share = max(share, max(waiting.values()) / stream.subject_packets)
        if stream in (streams.SUBMISSIONS, streams.TENANT_SUBMISSIONS):
            share = max(share, messages / self._service.settings.max_intake)
        return IntakeFill(stream.owner, messages, used, limit, min(1.0, round(share, 4)))

    async def _alert(self, name: str, fill: IntakeFill) -> None:
        critical = fill.share >= CRITICAL_SHARE
        last, was_critical = self._alerted.get(name, (float("-inf"), False))
        if time.monotonic() - last < ALERT_SECONDS and (was_critical or not critical):
            return
        self._alerted[name] = time.monotonic(), critical
        message = (
            f"the {name} intake is at {fill.share:.0%} of its limit, with {fill.messages} "
            f"packets waiting. Check that a {fill.reader} is ready, or add more."
        )
        account, _ = subjects.split_account(self._largest.get(INTAKES[name], ""))
        if account is not None and (tenant := self._registry.authority.accounts.get(account)):
            message += f" The tenant {quoted(tenant.name)} has the most."
        self._service.log.warning("an intake is filling", cause=message)
        details = {"stream": name, "reader": fill.reader, "share": str(fill.share)}
        await self._service.alert(ALERT_CODE, message, critical=critical, details=details)
