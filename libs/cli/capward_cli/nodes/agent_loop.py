"""The loop of a program on a node: once, or again and again through outages."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

from nats.aio.client import Client

from capward.errors import RefusedError, UnavailableError
from capward.mesh.connect import worker_settings
from capward_cli import output
from capward_cli.nodes import requests

Step = Callable[[], Awaitable[None]]


def run(prepare: Callable[[Client, str, str], Step], pause: float) -> None:
    """`prepare` gets NATS, the id and the token. SIGTERM lets the step under way finish."""
    with suppress(asyncio.CancelledError, KeyboardInterrupt):
        asyncio.run(_repeat(prepare, pause))


async def _repeat(prepare: Callable[[Client, str, str], Step], pause: float) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    if task := asyncio.current_task():
        loop.add_signal_handler(signal.SIGTERM, task.cancel)
    environment, log = worker_settings.environment_with(None), logging.getLogger("capward")
    async with requests.connected(environment, log, wait_forever=bool(pause)) as login:
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        step, last_error = prepare(*login), ""
        if not pause:
            await step()
            return
        while not stop.is_set():
            try:
                await step()
                if last_error:
                    output.note("in touch with the mesh again")
                last_error = ""
            except (RefusedError, UnavailableError) as error:
                if str(error) != last_error:
                    output.note(f"will try again: {(last_error := str(error))}")
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), pause)
