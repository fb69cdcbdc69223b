"""Showing results to the validator, apart from all other work, so that only they wait for it."""

from capward.errors import Code, Refusal
from capward.mesh.api.validator import JudgeOutputs, OutputVerdict
from capward.mesh.base.backlog import BATCH_ITEMS, Backlog
from capward.mesh.runtime.service import Service
from capward_dispatcher.engine import Engine
from capward_dispatcher.operations import ApplyVerdict, Validation


class OutputValidation:
    """Whatever this replica drops, or dies with, a tick hands to some replica again."""

    def __init__(self, service: Service, engine: Engine) -> None:
        self._bus = service.bus
        self._engine = engine
        self._backlog: Backlog[Validation] = Backlog()
        self._taken: set[Validation] = set()
        service.stage(self._backlog, self._validate, self._fail)
        engine.on_validations = self._take

    @property
    def has_room(self) -> bool:
        return len(self._taken) < BATCH_ITEMS

    def _take(self, validations: list[Validation]) -> None:
        for each in validations:
            if each not in self._taken and self._backlog.put(each):
                self._taken.add(each)

    async def _validate(self, batch: list[Validation]) -> None:
        outputs = JudgeOutputs([(each.id, each.topic) for each in batch])
        await self._apply(batch, await self._bus.ask(outputs))

    async def _fail(self, batch: list[Validation]) -> None:
        refusal = Refusal(Code.INTERNAL_ERROR, "the validator failed on the result; see its log")
        await self._apply(batch, [OutputVerdict(refusal=refusal)] * len(batch))

    async def _apply(self, batch: list[Validation], verdicts: list[OutputVerdict]) -> None:
        pairs = zip(batch, verdicts, strict=True)
        await self._engine.do_all([ApplyVerdict(each.id, each.nonce, said) for each, said in pairs])
        self._taken.difference_update(batch)
