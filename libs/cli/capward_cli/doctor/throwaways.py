"""The tenants, keys, topics and credentials that one run adds to the registry, and their removal.

Every name follows from the run's number, so a later run can remove what a killed one left. Adding
the first tenant claims the number. Numbers are reused, since a revoked credential's record stays.
"""

import re
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Final

import msgspec

from capward.errors import CapwardError, Code, RefusedError
from capward.mesh.base.times import now_ms, parse_rfc3339, rfc3339
from capward.mesh.protocol.packets import TERMINAL_STATES
from capward_cli import output
from capward_cli.api import PAGE_ITEMS, Api, segment
from capward_cli.doctor.findings import UncheckedError

PREFIX: Final = "capward-doctor"
LIFE_MS: Final = 15 * 60_000  # no run lasts this long, even if every answer times out
SCHEMA: Final = {"type": "object", "required": ["text"], "properties": {"text": {"type": "string"}}}
ROLES: Final = ("publisher", "viewer")
_TENANT: Final = re.compile(rf"{PREFIX}-([1-9]\d{{0,5}})-[ab]", re.ASCII)
_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Throwaways(msgspec.Struct):
    number: int
    keys: dict[str, str] = {}  # by the key's name
    tokens: dict[str, str] = {}  # by worker id

    def __repr__(self) -> str:
        return f"Throwaways({self.number})"

    @property
    def name(self) -> str:
        """Also the schema's id."""
        return f"{PREFIX}-{self.number}"

    @property
    def tenants(self) -> tuple[str, str]:
        return f"{self.name}-a", f"{self.name}-b"

    @property
    def workers(self) -> list[str]:
        """Each is alone in a pool of its own name, which has one topic."""
        return [f"{self.name}-worker-{number}" for number in (1, 2, 3)]

    @property
    def idle_topic(self) -> str:
        """No worker takes its jobs."""
        return topic_of(self.name)


def topic_of(pool: str) -> str:
    return f"job.{pool}"


def key_name(tenant: str, role: str) -> str:
    return f"{tenant}-{role}"


@contextmanager
def added(api: Api) -> Iterator[Throwaways | UncheckedError]:
    """Yield them, or why they could not be added. SIGTERM and SIGHUP count as Ctrl-C."""
    made: Throwaways | None = None
    with _handling_signals(signal.default_int_handler):
        try:
            result: Throwaways | UncheckedError
            try:
                with _uninterrupted():  # or a write that is under way could follow the removal
                    result = made = _claim(api)
                    _fill(api, made)
            except CapwardError as error:
                result = UncheckedError(f"throw-away tenants could not be added: {error}")
            yield result
        finally:
            if made:
                with _uninterrupted():
                    _remove(api, made)


def _claim(api: Api) -> Throwaways:
    ages: dict[int, int] = {}
    for tenant in api.get("/tenants")["items"]:
        if (found := _TENANT.fullmatch(tenant["name"])) and tenant["created_at"]:
            ages[int(found[1])] = now_ms() - parse_rfc3339(tenant["created_at"])
    for number, age in ages.items():
        if age > LIFE_MS:
            _remove(api, Throwaways(number))
    numbers = (number for number in count(1) if number not in ages)
    while True:
        made = Throwaways(next(numbers))
        try:
            api.post("/tenants", {"name": made.tenants[0]})
        except RefusedError as error:
            if error.code != Code.CONFLICT:  # which means that another run was quicker
                raise
        else:
            return made


def _fill(api: Api, made: Throwaways) -> None:
    api.post("/tenants", {"name": made.tenants[1]})
    for tenant in made.tenants:
        for role in ROLES:
            key = {"name": key_name(tenant, role), "role": role, "tenant": tenant}
            made.keys[key["name"]] = api.post("/keys", key)["key"]
    api.post("/schemas", {"id": made.name, "schema": SCHEMA})
    for pool in (made.name, *made.workers):
        topic = {"name": topic_of(pool), "pool": pool, "input_schema_id": made.name}
        api.post("/topics", topic | {"max_retries": 0})
    for worker in made.workers:
        credential = {
            "worker_id": worker,
            "allowed_pools": [worker],
            "allowed_topics": [topic_of(worker)],
            "tenants": made.tenants,
            "expires_at": rfc3339(now_ms() + LIFE_MS),
        }
        made.tokens[worker] = api.post("/workers/credentials", credential)["token"]


def _remove(api: Api, made: Throwaways) -> None:
    """The tenants go last, since they mark what is left. Their keys and jobs go with them."""

    def delete(path: str) -> None:
        try:
            api.delete(path)
        except RefusedError as error:
            if error.code != Code.NOT_FOUND:
                raise

    try:
        for worker in made.workers:
            delete(f"/workers/credentials/{worker}")
        for tenant in made.tenants:
            _cancel_jobs(api, tenant)
        for pool in (made.name, *made.workers):
            delete(f"/topics/{topic_of(pool)}")
        with suppress(RefusedError):  # the operator has bound it to a topic of their own
            delete(f"/schemas/{made.name}")
        with ThreadPoolExecutor() as threads:  # each waits for the erasure
            list(threads.map(delete, (f"/tenants/{tenant}" for tenant in made.tenants)))
    except CapwardError as error:
        output.note(
            f"Not all of {made.name}* could be removed: {error} "
            f"A run of `capward doctor` after {LIFE_MS // 60_000} minutes removes the rest."
        )


def _cancel_jobs(api: Api, tenant: str) -> None:
    """A job that outlived its topic would be refused, and count against the rollout for a day."""
    for job in list(api.pages("/jobs", PAGE_ITEMS, {"tenant": tenant})):
        if job["state"] not in TERMINAL_STATES:
            with suppress(RefusedError):  # its tenant is being erased
                api.post(f"/jobs/{segment(job['id'])}/cancel", query={"tenant": tenant})


@contextmanager
def _handling_signals(handler: Callable[[int, Any], object]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    heeded = [each for each in _SIGNALS if is_main and signal.getsignal(each) != signal.SIG_IGN]
    before = {each: signal.signal(each, handler) for each in heeded}
    try:
        yield
    finally:
        for each, earlier in before.items():
            signal.signal(each, earlier)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """The first signal takes effect when the block ends, and a second at once."""
    received: list[int] = []

    def defer(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    try:
        with _handling_signals(defer):
            yield
    finally:
        if received:
            raise KeyboardInterrupt
