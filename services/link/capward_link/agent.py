"""The link agent: fetch this node's declaration, check it, record the intent, run the host."""

import os
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.edge import nodes
from capward.mesh.edge.nodes import NodeReport, Signed
from capward.mesh.protocol import signing, subjects
from capward.mesh.protocol.limits import ID_CHARS, MESSAGE_CHARS
from capward_link.host import Host, Report

Ask = Callable[[str, Any], Awaitable[bytes]]  # a subject and a request, to the answer's JSON


class Agent:
    """It keeps the declaration in memory only. After a restart it fetches and applies again."""

    def __init__(self, keys: Sequence[signing.PublicKey], host: Host, drift_seconds: float) -> None:
        self._keys = keys
        self._host = host
        self._drift_seconds = drift_seconds
        self._digest = ""  # of the declaration that was fetched last
        self._declaration = b""  # empty if its signature was wrong
        self._applied = False
        self._due = 0.0  # monotonic
        self._failures = 0
        self._unreported: NodeReport | None = None

    async def step(self, ask: Ask) -> NodeReport | None:
        """The outcome, if there was anything to do. After an exception, call it again."""
        if self._unreported is None:
            await self._fetch(ask)
        if self._unreported is None and self._declaration and time.monotonic() >= self._due:
            self._unreported = await self._converge(ask)
        if outcome := self._unreported:
            await ask(subjects.NODE_REPORT, outcome)
            self._unreported = None
        return outcome

    async def _fetch(self, ask: Ask) -> None:
        key = os.urandom(32)
        answer = await ask(subjects.NODE_FETCH, nodes.Fetch(key, self._digest))
        try:
            if (sealed := msgspec.json.decode(answer, type=bytes | None)) is None:
                self._digest, self._declaration = "", b""  # stop repairing drift
                raise RefusedError(Code.NOT_FOUND, "nothing is pushed for this credential's node")
            if not sealed:
                return
            signed = msgspec.json.decode(signing.unsealed(key, sealed) or b"", type=Signed)
        except msgspec.DecodeError:
            raise UnavailableError("the answer is not one to this request") from None
        data = signed.text.encode()
        self._digest, self._declaration = nodes.digest_of(data), b""
        message = nodes.SIGNED_PREFIX + data
        if any(signing.verifies(each, signed.signature, message) for each in self._keys):
            self._declaration, self._applied, self._due, self._failures = data, False, 0, 0
            return
        self._unreported = replace(
            self._new_report(0),
            state="refused",
            code=Code.SIGNATURE_INVALID,
            message="the pinned key did not sign it. Compare it with `capward node key`.",
        )

    def _new_report(self, serial: int) -> NodeReport:
        return NodeReport(secrets.token_hex(12), serial, self._digest, "applying")

    async def _converge(self, ask: Ask) -> NodeReport | None:
        about = self._new_report(msgspec.json.decode(self._declaration, type=nodes.Address).serial)
        report = await self._host.run("plan", self._declaration)
        if self._applied and not report.changed and not report.faults:
            self._due = time.monotonic() + self._drift_seconds
            # The registry may have lost the outcome, and would then show `pending` for ever.
            await ask(subjects.NODE_REPORT, replace(about, state="applied", still=True))
            return None
        if report.outcome != "refused":
            await ask(subjects.NODE_REPORT, _with_steps(about, report))
            report = await self._host.run("apply", self._declaration)
        self._applied = report.outcome == "applied"
        self._failures = 0 if self._applied else self._failures + 1
        retry = 2 ** min(self._failures, 20) if self._failures else self._drift_seconds
        self._due = time.monotonic() + min(retry, self._drift_seconds)
        outcome = _with_steps(about, report)
        if self._applied:
            return replace(outcome, state="applied")
        outcome = replace(outcome, state="refused" if report.outcome == "refused" else "failed")
        for fault in report.faults[:1]:
            resource, message = (fault.id or "")[:ID_CHARS], fault.message[:MESSAGE_CHARS]
            outcome = replace(outcome, code=fault.code, resource=resource, message=message)
        return outcome


def _with_steps(about: NodeReport, report: Report) -> NodeReport:
    steps = [(step.action, step.id or "") for step in report.steps[: nodes.REPORTED_STEPS]]
    return replace(about, changed=report.changed, steps=tuple(steps))
