"""Judging batches of inputs and outputs against their topics' rules."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Final, TypeVar

from capward.errors import Refusal, RefusedError
from capward.mesh.api.dispatcher import Admission
from capward.mesh.api.validator import JudgeOutputs, OutputVerdict, Trial, TrySchema
from capward.mesh.policy.authority import Authority
from capward.mesh.protocol import payloads
from capward.mesh.protocol.payloads import sealed_key
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.schemas.compiler import compile_schema
from capward_validator.payload_store import PayloadStore
from capward_validator.requests import Candidate
from capward_validator.rules import Rule, Rules

V = TypeVar("V", Admission, OutputVerdict)

NO_RULE: Final = Rule()


def _value(data: bytes | Refusal, what: str) -> tuple[Any, Refusal | None]:
    if isinstance(data, Refusal):
        return None, data
    try:
        return payloads.parse_json(data, what), None
    except RefusedError as error:
        return None, error.refusal


def _unwrapped(value: Any) -> Any:
    return value.get("context", value) if isinstance(value, dict) else value


def _admission(
    candidate: Candidate, rule: Rule, data: bytes | Refusal, copies: dict[str, bytes]
) -> Admission:
    fields, warnings = candidate.fields, rule.warnings
    fault = candidate.fault or rule.refusal
    if isinstance(data, Refusal):
        return Admission(**fields, refusal=fault or data)
    key, digest = sealed_key(payloads.INPUT, fields["id"], data)
    if not fault:
        value, fault = _value(data, "the payload")
    if not fault:
        fault = rule.breach(_unwrapped(value) if fields.get("wrapped") else value, "the payload")
        if fault and rule.mode == "warn":
            warnings += (fault,)
            fault = None
    if not fault or candidate.inline:  # a dead letter can be retried only with its payload
        copies[key] = data
    return Admission(
        **fields,
        input=key if key in copies else "",
        digest=digest,
        schema_digest=rule.schema_digest,
        refusal=fault,
        warnings=warnings,
    )


def _verdict(
    job_id: str, rule: Rule, data: bytes | Refusal, copies: dict[str, bytes]
) -> OutputVerdict:
    value, fault = _value(data, "the result")
    fault = fault or rule.breach(value, "the result")
    refused = fault is not None and rule.mode == "enforce"
    key = digest = ""
    if isinstance(data, bytes):
        key, digest = sealed_key(payloads.OUTPUT, job_id, data)
        if not refused:
            copies[key] = data
    if refused:
        return OutputVerdict("", digest, rule.schema_digest, refusal=fault)
    return OutputVerdict(key, digest, rule.schema_digest, warning=fault)


class Judge:
    def __init__(self, registry: RegistryCopy, rules: Rules, store: PayloadStore) -> None:
        self._registry = registry
        self._rules = rules
        self._store = store

    async def inputs(self, candidates: list[Candidate], seal: bool = True) -> list[Admission]:
        """In order. The payloads of those that pass are sealed on return."""
        return await self._with_current_registry(
            lambda authority: self._inputs(authority, candidates, seal)
        )

    async def outputs(self, command: JudgeOutputs) -> list[OutputVerdict]:
        return await self._with_current_registry(
            lambda authority: self._outputs(authority, command.jobs)
        )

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
                    value, _ = _value(data, "the payload")
                    value = (
                        _unwrapped(value) if sample.wrapped and binding.side == "input" else value
                    )
                    if violations := await asyncio.to_thread(schema.violations, value):
                        failures[sample.job_id] = violations
        return Trial(tried, failures)

    async def _with_current_registry(
        self, judge: Callable[[Authority], Awaitable[list[V]]]
    ) -> list[V]:
        """A refusal stands only if no acknowledged write was missing when it was made."""
        authority = await self._registry.current()
        revision = self._registry.revision
        verdicts = await judge(authority)
        if any(verdict.refusal for verdict in verdicts):
            authority = await self._registry.confirmed()
            if self._registry.revision != revision:
                return await judge(authority)
        return verdicts

    async def _inputs(
        self, authority: Authority, candidates: list[Candidate], seal: bool
    ) -> list[Admission]:
        topics = {each.topic for each in candidates if not each.fault}
        rules = {name: await self._rules.for_input(authority, name) for name in topics}
        admissions: dict[int, Admission] = {}
        copies: dict[str, bytes] = {}
        stored: list[tuple[int, Candidate, Rule]] = []
        for number, each in enumerate(candidates):
            rule = NO_RULE if each.fault else rules[each.topic]
            if data := each.inline or each.fault or rule.refusal:
                admissions[number] = _admission(each, rule, data, copies)
            else:
                stored.append((number, each, rule))
        await self._store.seal(copies if seal else {})
        judged = await self._each(
            (each.source for _, each, _ in stored),
            lambda n, data, copies: _admission(*stored[n][1:], data, copies),
        )
        admissions.update(zip((number for number, _, _ in stored), judged, strict=True))
        return [admissions[number] for number in range(len(candidates))]

    async def _outputs(
        self, authority: Authority, jobs: list[tuple[str, str]]
    ) -> list[OutputVerdict]:
        topics = {topic for _, topic in jobs}
        rules = {name: await self._rules.for_output(authority, name) for name in topics}
        return await self._each(
            (payloads.RESULT + job_id for job_id, _ in jobs),
            lambda n, data, copies: _verdict(jobs[n][0], rules[jobs[n][1]], data, copies),
        )

    async def _each(
        self, keys: Iterable[str], judge: Callable[[int, bytes | Refusal, dict[str, bytes]], V]
    ) -> list[V]:
        verdicts: list[V] = []
        async for values in self._store.read(list(keys)):
            copies: dict[str, bytes] = {}
            for data in values:
                verdicts.append(judge(len(verdicts), data, copies))
            await self._store.seal(copies)
        return verdicts
