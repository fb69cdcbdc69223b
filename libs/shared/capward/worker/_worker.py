"""Declaring a worker, and running it."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from capward.errors import CapwardError, UnavailableError
from capward.mesh.connect import worker_settings
from capward.mesh.connect.logins import Logins
from capward.mesh.protocol import names
from capward.worker._announcer import WorkerConfig
from capward.worker._handlers import Handler, log
from capward.worker._runtime import Runtime

F = TypeVar("F", bound=Callable[..., Any])


class Worker:
    """What is not passed comes from the environment, and then from `env_file`:

    CAPWARD_WORKER_ID (an id, or a prefix ending in `*` under which it picks one),
    CAPWARD_WORKER_TOKEN, CAPWARD_POOL, CAPWARD_REGION and NATS_URL. With CAPWARD_TRUST_FILE, from
    `capward worker enrol`, it proves its key instead of sending its token. `redis_url` is not used.
    """

    def __init__(
        self,
        id: str | None = None,
        *,
        token: str | None = None,
        pool: str | None = None,
        region: str | None = None,
        concurrency: int = 8,
        capabilities: Iterable[str] = (),
        labels: Mapping[str, str] | None = None,
        heartbeat_seconds: float = 2.0,
        nats_url: str | None = None,
        redis_url: str | None = None,
        env_file: str | os.PathLike[str] | None = None,
    ) -> None:
        if concurrency < 1 or not heartbeat_seconds > 0:
            raise ValueError("concurrency and heartbeat_seconds must be above zero")
        environment = worker_settings.environment_with(env_file)
        self._trust = worker_settings.trust_in(environment)

        def setting(given: str | None, name: str, default: str = "") -> str:
            value = environment.get(f"CAPWARD_{name}", "") if given is None else given
            return value.strip() or default

        default_id = self._trust.enrolment.worker_id if self._trust else "worker-*"
        self._config = WorkerConfig(
            worker_settings.own_id(setting(id, "WORKER_ID", default_id)),
            worker_settings.token_in(environment) if token is None else token.strip(),
            setting(pool, "POOL", names.DEFAULT_POOL),
            setting(region, "REGION"),
            concurrency,
            (capabilities,) if isinstance(capabilities, str) else tuple(capabilities),
            dict(labels or {}),
            heartbeat_seconds,
        )
        self._logins = partial(Logins.find, "worker", nats_url, environment)
        self._handlers: dict[str, Handler] = {}
        self._stop = asyncio.Event()

    @property
    def id(self) -> str:
        return self._config.id

    def job(
        self, topic: str, *, retry_on: type[Exception] | tuple[type[Exception], ...] = ()
    ) -> Callable[[F], F]:
        """Register `handler(payload)` or `handler(payload, job)`, async or blocking.

        The payload is decoded as its annotation says. Exceptions in `retry_on` count as retryable.
        """
        if not isinstance(topic, str) or not names.is_topic(topic):
            raise ValueError(f"{topic!r} is not a topic name. Use {names.TOPIC_RULE}.")
        if topic in self._handlers:
            raise ValueError(f"{topic} has a handler already")

        def register(function: F) -> F:
            kinds = retry_on if isinstance(retry_on, tuple) else (retry_on,)
            self._handlers[topic] = Handler(function, kinds)
            return function

        return register

    async def serve(self) -> None:
        """Work until `stop` is called and the running jobs have finished."""
        if not self._handlers:
            raise ValueError("the worker has no handler. Add one with @worker.job(topic).")
        await Runtime(self._config, self._logins(), self._handlers, self._trust).serve(self._stop)

    def stop(self) -> None:
        """Take no more jobs. Call it in the loop that runs `serve`."""
        self._stop.set()

    def run(self) -> None:
        """`serve` as a program: SIGTERM or Ctrl-C stops it in order, and a second one at once."""
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

        def on_signal(number: int) -> None:
            if self._stop.is_set():
                log.warning("stopping at once; the running jobs will be tried again")
                os._exit(128 + number)
            self.stop()

        async def main() -> None:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
            await self.serve()

        try:
            asyncio.run(main())
        except CapwardError as error:
            log.error("%s", error)
            sys.exit(3 if isinstance(error, UnavailableError) else 1)
