import asyncio
from contextlib import suppress

from capward.mesh.base.tasks import end


async def test_a_task_that_swallows_a_cancellation_is_ended_all_the_same():
    async def stubborn():
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        await asyncio.sleep(60)

    task = asyncio.create_task(stubborn())
    await asyncio.sleep(0)
    await end([task])
    assert task.cancelled()
