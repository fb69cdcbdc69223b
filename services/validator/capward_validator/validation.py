"""Validating batches of inputs and outputs against their topics' rules.

A payload that is slow to check gets None in place of a verdict, so that its batch can go on. The
caller asks again with `patient`, apart from its other work.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Final, TypeVar

from capward.errors import Code, Refusal, RefusedError
from capward.mesh.api.dispatcher import Admission
from capward.mesh.api.validator import OutputVerdict, Trial, TrySchema, ValidateOutputs
from capward.mesh.policy.authority import Authority
from capward.mesh.protocol import payloads
from capward.mesh.protocol.payloads import copy_key
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.schemas.compiler import compile_schema
from capward_validator.payload_store import PayloadStore
from capward_validator.requests import Candidate
from capward_validator.rules import Rule, Rules

V = TypeVar("V", Admission, OutputVerdict)

SLOW_PAYLOADS: Final = 8  # of one schema in a batch, after which its others are not even tried
NO_RULE: Final = Rule()
FAILED: Final = Refusal(Code.INTERNAL_ERROR, "the validator failed on this job; its log says why")


def _unwrapped(value: Any) -> Any:
    return value.get("context", value) if isinstance(value, dict) else value


class _Batch:
    """The checks of one batch, and the copies that are to be stored for it."""

    def __init__(self, report_bug: Callable[[str], None], *, patient: bool) -> None:
        self.patient = patient
        self.copies: dict[str, bytes] = {}
        self._report_bug = report_bug
        self._slow: Counter[str] = Counter()  # by schema

    def _faults(
        self, rule: Rule, data: bytes, what: str, trace_id: str = "", *, wrapped: bool = False
    ) -> tuple[Refusal | None, Refusal | None] | None:
        """Why it cannot be checked, and how it breaks the schema. None if that is slow to tell."""
        if self._slow and self._slow[rule.schema_id] >= SLOW_PAYLOADS:
            return None
        try:
            value = payloads.parse_json(data, what)
            value = _unwrapped(value) if wrapped else value
            return None, rule.breach(value, what, patient=self.patient)
        except TimeoutError:
            self._slow[rule.schema_id] += 1
            return None
        except RefusedError as error:
            return error.refusal, None
        except Exception:
            self._report_bug(trace_id)
            return FAILED, None

    def admission(
        self, candidate: Candidate, rule: Rule, data: bytes | Refusal
    ) -> Admission | None:
        fields, warnings = candidate.fields, rule.warnings
        fault = candidate.fault or rule.refusal
        if isinstance(data, Refusal):
            return Admission(**fields, refusal=fault or data)
        if not fault:
            wrapped = fields.get("wrapped", False)
            if not (
                found := self._faults(rule, data, "the payload", fields["trace"], wrapped=wrapped)
            ):
                return None
            fault, breach = found
            if breach and rule.mode == "warn":
                warnings += (breach,)
            else:
                fault = fault or breach
        key, digest = copy_key(payloads.INPUT, fields["id"], data)
        if kept := not fault or candidate.inline:  # a dead letter needs its payload for a retry
            self.copies[key] = data
        return Admission(
            **fields,
            input=key if kept else "",
            digest=digest,
            schema_digest=rule.schema_digest,
            refusal=fault,
            warnings=warnings,
        )

    def verdict(self, job_id: str, rule: Rule, data: bytes | Refusal) -> OutputVerdict | None:
        key = digest = ""
        if isinstance(data, Refusal):
            fault: Refusal | None = data
        elif found := self._faults(rule, data, "the result"):
            fault = found[0] or found[1]
            key, digest = copy_key(payloads.OUTPUT, job_id, data)
        else:
            return None
        if fault and rule.mode == "enforce":
            return OutputVerdict("", digest, rule.schema_digest, refusal=fault)
        if isinstance(data, bytes):
            self.copies[key] = data
        return OutputVerdict(key, digest, rule.schema_digest, warning=fault)


class Validation:
    def __init__(
        self,
        registry: RegistryCopy,
        rules: Rules,
        store: PayloadStore,
        report_bug: Callable[[str], None],
    ) -> None:
        self._registry = registry
        self._rules = rules
        self._store = store
        self._report_bug = report_bug

    async def inputs(
        self, candidates: list[Candidate], *, patient: bool, dry_run: bool = False
    ) -> list[Admission | None]:
        """In order. The payloads of those that pass are copied on return."""

        async def validate(authority: Authority) -> list[Admission | None]:
            topics = {each.topic for each in candidates if not each.fault}
            rules = {name: await self._rules.for_input(authority, name) for name in topics}
            batch = _Batch(self._report_bug, patient=patient)
            given, stored = [], []  # each: its position, itself, its rule and its data or key
            for number, each in enumerate(candidates):
                rule = NO_RULE if each.fault else rules[each.topic]
                if data := each.inline or each.fault or rule.refusal:
                    given.append((number, each, rule, data))
                else:
                    stored.append((number, each, rule))
            verdicts = await self._check(
                batch, lambda: [batch.admission(*each[1:]) for each in given], dry_run=dry_run
            )
            verdicts += await self._check_stored(
                batch,
                (each.source for _, each, _ in stored),
                lambda n, data: batch.admission(*stored[n][1:], data),
            )
            if not (given and stored):
                return verdicts
            found = dict(zip((each[0] for each in (*given, *stored)), verdicts, strict=True))
            return [found[number] for number in range(len(candidates))]

        return await self._with_current_registry(validate)

    async def outputs(self, command: ValidateOutputs) -> list[OutputVerdict | None]:
        jobs = command.jobs

        async def validate(authority: Authority) -> list[OutputVerdict | None]:
            topics = {topic for _, topic in jobs}
            rules = {name: await self._rules.for_output(authority, name) for name in topics}
            batch = _Batch(self._report_bug, patient=command.patient)
            return await self._check_stored(
                batch,
                (payloads.RESULT + job_id for job_id, _ in jobs),
                lambda n, data: batch.verdict(jobs[n][0], rules[jobs[n][1]], data),
            )

        return await self._with_current_registry(validate)

    async def try_schema(self, command: TrySchema) -> Trial:
        """Payloads that have expired are not counted."""
        binding, tried, failures = command.binding, 0, {}
        schema = await asyncio.to_thread(compile_schema, binding.schema_id, command.bundle.schemas)
        samples = [each for each in command.samples if getattr(each, binding.side)]
        waiting = iter(samples)
        async for values in self._store.read([getattr(each, binding.side) for each in samples]):
            for data, sample in zip(values, waiting, strict=False):
                if isinstance(data, bytes):
                    tried += 1
                    try:
                        value = payloads.parse_json(data)
                    except RefusedError:  # the result of a topic that had no schema
                        value = None
                    if sample.wrapped and binding.side == "input":
                        value = _unwrapped(value)
                    if violations := await asyncio.to_thread(schema.violations, value):
                        failures[sample.job_id] = violations
        return Trial(tried, failures)

    async def _with_current_registry(
        self, validate: Callable[[Authority], Awaitable[list[V | None]]]
    ) -> list[V | None]:
        """A refusal stands only if no acknowledged write was missing when it was made."""
        authority = await self._registry.current()
        revision = self._registry.revision
        verdicts = await validate(authority)
        if any(verdict and verdict.refusal for verdict in verdicts):
            authority = await self._registry.confirmed()
            if self._registry.revision != revision:
                return await validate(authority)
        return verdicts

    async def _check(
        self, batch: _Batch, check: Callable[[], list[V | None]], *, dry_run: bool = False
    ) -> list[V | None]:
        verdicts = await asyncio.to_thread(check) if batch.patient else check()
        copies, batch.copies = batch.copies, {}
        if not dry_run:
            await self._store.write(copies)
        return verdicts

    async def _check_stored(
        self, batch: _Batch, keys: Iterable[str], check: Callable[[int, bytes | Refusal], V | None]
    ) -> list[V | None]:
        def check_page(start: int, values: list[bytes | Refusal]) -> list[V | None]:
            return [check(number, data) for number, data in enumerate(values, start)]

        verdicts: list[V | None] = []
        async for values in self._store.read(list(keys)):
            verdicts += await self._check(batch, partial(check_page, len(verdicts), values))
        return verdicts
