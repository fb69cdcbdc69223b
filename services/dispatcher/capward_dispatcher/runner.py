"""Getting a batch through the script, whatever is wrong with a part of it.

A run that raises has changed nothing. A stored job at fault is set aside, and an operation at fault
is found by halving the batch. If even an empty run raises, none is at fault, and all of it waits.
"""

import asyncio
import secrets
import time
from functools import partial
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from capward.errors import Code, Refusal
from capward.mesh.base.errors import SetupError
from capward.mesh.runtime.service import Service
from capward_dispatcher.operations import Answer, Batch, Entry, SetAside, reply_decoder
from capward_dispatcher.store import JobStore, ScriptError

FAILED: Final = Refusal(Code.INTERNAL_ERROR, "the dispatcher failed; its log says why")
HOLD_SECONDS: Final = 1.0
SUSPECTED_JOBS: Final = 8  # if the script raises on more in one run, the jobs are not the cause


class Run(msgspec.Struct, frozen=True):
    """One that Redis has made, and that is not yet recorded and announced."""

    entry: Entry | None
    placed: Entry | None
    answer: Answer | None
    started: float  # monotonic


class Runner:
    def __init__(self, service: Service, store: JobStore) -> None:
        self._service = service
        self._store = store

    async def apply(self, batch: Batch) -> tuple[list[Run], list[Any]]:
        """The runs that it took, and each operation's reply: its own, None or FAILED."""
        runs: list[Run] = []
        return runs, await self._apply(batch, runs)

    async def _apply(self, batch: Batch, runs: list[Run]) -> list[Any]:
        ops = batch.ops
        try:
            return await self._run(batch, runs)
        except SetupError:
            raise
        except Exception:
            if len(ops) <= 1:
                self._service.report_bug()
        if len(ops) > 1:
            halves = ops[: len(ops) // 2], ops[len(ops) // 2 :]
            return [r for half in halves for r in await self._apply(replace(batch, ops=half), runs)]
        if await self._wait_for_empty_run(replace(batch, ops=[]), runs):
            return await self._apply(batch, runs)
        return [FAILED] * len(ops)

    async def _wait_for_empty_run(self, batch: Batch, runs: list[Run]) -> bool:
        """Whether that took more than one try."""
        waited = False
        while True:
            try:
                await self._run(batch, runs)
                return waited
            except SetupError:
                raise
            except Exception:
                self._service.report_bug()
            waited = True
            await asyncio.sleep(HOLD_SECONDS)

    async def _run(self, batch: Batch, runs: list[Run]) -> list[Any]:
        """Again if Redis's reply was lost, or once more jobs at fault are known."""
        at_fault: list[SetAside] = []
        answer, suspected = None, 0
        while answer is None:
            run_id, started = secrets.token_hex(8), time.monotonic()
            whole = replace(batch, ops=[*at_fault, *batch.ops]) if at_fault else batch
            try:
                entry, placed, answer = await self._service.retry_outages(
                    partial(self._store.run, run_id, whole)
                )
                runs.append(Run(entry, placed, answer, started))
            except ScriptError as error:
                suspected += not error.is_damaged
                if (
                    not error.job_id
                    or suspected > SUSPECTED_JOBS
                    or SetAside(error.job_id) in at_fault
                ):
                    raise
                self._service.report_bug()
                at_fault.append(SetAside(error.job_id))
        replies: list[Any] = [None] * len(whole.ops)
        for position, reply in zip(answer.replied, answer.replies, strict=True):
            replies[position] = reply_decoder(type(whole.ops[position])).decode(reply)
        return replies[len(at_fault) :]
