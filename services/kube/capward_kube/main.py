"""Wiring. It answers once it knows who it is and which Nodes there are, with or without a mesh."""

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Final, TypeVar

import structlog

from capward.errors import CapwardError, Code, RefusedError, UnavailableError
from capward.mesh.base import tasks
from capward.mesh.connect import urls
from capward.mesh.runtime import health, process, service_log
from capward.mesh.runtime.settings import ProcessSettings
from capward.mesh.runtime.status import StatusTracker
from capward_kube import names, serving
from capward_kube.admission import Review, Webhook
from capward_kube.cluster import Cluster
from capward_kube.evaluator import Evaluator
from capward_kube.extender import BindCall, Extender, FilterCall, PreemptCall
from capward_kube.judging import Judge
from capward_kube.nodes import Nodes
from capward_kube.settings import Settings
from capward_kube.waiting import Waiting

PAUSE_SECONDS: Final = 1.0
TOKEN_SECONDS: Final = 60.0
COMPLAINT_SECONDS: Final = 60.0

T = TypeVar("T")

log = structlog.get_logger()


def run() -> int:
    """Until SIGTERM or SIGINT."""
    service_log.configure(ProcessSettings())  # for the case that the settings are wrong
    try:
        service_log.configure(ProcessSettings.from_environment(os.environ))
        asyncio.run(_live(Settings.from_environment(os.environ)))
    except CapwardError as error:
        log.error("cannot start", service="kube", cause=str(error))
        return process.EXIT_SETUP
    log.info("stopped")
    return 0


async def _live(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    tracker = StatusTracker("kube")
    async with AsyncExitStack() as stack:
        work = _work(settings, tracker, stack)
        running = [asyncio.create_task(each) for each in (work, stop.wait())]
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        tracker.stopping = True
        await tasks.end(running)
        for task in done:
            task.result()


async def _work(settings: Settings, tracker: StatusTracker, stack: AsyncExitStack) -> None:
    started = False
    tracker.ready_when("start-up", lambda: started)
    if settings.health_port:
        stack.callback((await health.serve(tracker, settings.host, settings.health_port)).close)
    for_anyone, for_scheduler = settings.for_anyone(), settings.for_scheduler()
    evaluator = Evaluator(*urls.find_gateway())
    stack.push_async_callback(evaluator.close)
    cluster = Cluster(settings.find_cluster)
    stack.push_async_callback(cluster.close)
    admitting = stack.enter_context(serving.bind(settings.host, settings.webhook_port))
    scheduling = stack.enter_context(serving.bind(settings.host, settings.extender_port))

    nodes = Nodes(cluster)
    judge = Judge(nodes, evaluator)
    waiting = Waiting(cluster, judge)
    binder = await _persist(cluster.username)
    await _persist(nodes.read)
    await _persist(waiting.recover)
    webhook = Webhook(binder, cluster.policy_of, tracker.counts)
    extender = Extender(cluster, evaluator, judge, waiting, tracker.counts)
    verbs: dict[str, serving.Route] = {
        "/filter": (FilterCall, extender.filter),
        "/preempt": (PreemptCall, extender.preempt),
        "/bind": (BindCall, extender.bind),
    }
    # They end in reverse: the last bindings still need the webhook, and then their outcomes stored.
    stack.push_async_callback(extender.drain, serving.DRAIN_SECONDS)
    admit: dict[str, serving.Route] = {names.ADMIT_PATH: (Review, webhook.admit)}
    await stack.enter_async_context(serving.serve(admitting, for_anyone, admit, tracker))
    await stack.enter_async_context(serving.serve(scheduling, for_scheduler, verbs, tracker))
    started = True
    log.info("ready", user=binder, nodes=len(nodes.known))
    await asyncio.gather(
        _repeat(nodes.follow, PAUSE_SECONDS),
        _repeat(waiting.review, PAUSE_SECONDS),
        _repeat(cluster.renew_token, TOKEN_SECONDS),
    )


async def _persist(step: Callable[[], Awaitable[T]]) -> T:
    """Wait for the API server. A refusal of our credential or rights ends the start."""
    while True:
        try:
            return await step()
        except (UnavailableError, RefusedError) as error:
            if isinstance(error, RefusedError) and error.code != Code.OVERLOADED:
                raise
            log.warning("waiting", cause=str(error))
        await asyncio.sleep(PAUSE_SECONDS)


async def _repeat(step: Callable[[], Awaitable[None]], seconds: float) -> None:
    quiet_until = 0.0
    while True:
        try:
            await step()
        except CapwardError as error:
            if time.monotonic() >= quiet_until:
                quiet_until = time.monotonic() + COMPLAINT_SECONDS
                log.warning("will retry", step=step.__name__, cause=str(error))
        await asyncio.sleep(seconds)
