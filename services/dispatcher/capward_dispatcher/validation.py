"""Showing results to the validator, apart from all other work, so that only they wait for it."""

from capward.errors import Code, Refusal
from capward.mesh.api.validator import OutputVerdict, ValidateOutputs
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
        self._slow: Backlog[Validation] = Backlog()  # results that are slow to check
        self._taken: set[Validation] = set()
        service.stage(self._backlog, self._validate, self._fail)
        service.stage(self._slow, self._validate_slowly, self._fail)
        engine.on_validations = self._take

    @property
    def has_room(self) -> bool:
        return len(self._backlog) < BATCH_ITEMS

    def _take(self, validations: list[Validation]) -> None:
        for each in validations:
            if each not in self._taken and self._backlog.put(each):
                self._taken.add(each)

    async def _validate(self, batch: list[Validation]) -> None:
        verdicts = await self._bus.ask(
            ValidateOutputs([(each.output, each.topic) for each in batch])
        )
        found = dict(zip(batch, verdicts, strict=True))
        await self._apply({each: verdict for each, verdict in found.items() if verdict})
        for each, verdict in found.items():
            if verdict is None and not self._slow.put(each):
                self._taken.discard(each)

    async def _validate_slowly(self, batch: list[Validation]) -> None:
        for each in filter(self._taken.__contains__, batch):
            (verdict,) = await self._bus.ask(
                ValidateOutputs([(each.output, each.topic)], patient=True)
            )
            assert verdict
            await self._apply({each: verdict})

    async def _fail(self, batch: list[Validation]) -> None:
        refusal = Refusal(Code.INTERNAL_ERROR, "the validator failed on the result; see its log")
        await self._apply(dict.fromkeys(batch, OutputVerdict(refusal=refusal)))

    async def _apply(self, verdicts: dict[Validation, OutputVerdict]) -> None:
        await self._engine.do_all([ApplyVerdict(k.id, k.nonce, v) for k, v in verdicts.items()])
        self._taken.difference_update(verdicts)
