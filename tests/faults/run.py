"""One run: start a mesh and its load, play the faults in turn, and gather the history."""

import asyncio
import itertools
import logging
import random
import signal
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import msgspec

from capward.mesh.base.tasks import end
from capward.mesh.connect.connection import Connection
from capward.mesh.connect.logins import Logins
from capward.mesh.log.export_files import CHECKPOINT, KEY, RECORDS
from capward.mesh.protocol import subjects
from capward.mesh.protocol.names import DEFAULT_TENANT
from capward_cli.local.plan import STRICT_FLAGS
from tests.faults import checker, placing, tenants, worker
from tests.faults.admin import PATIENCE_SECONDS, Admin
from tests.faults.fleet import Fleet
from tests.faults.history import Fault, History
from tests.faults.load import Load
from tests.faults.stages import Clustered, Single
from tests.faults.witness import Witness
from tests.support.log import event

LIVENESS_SECONDS = 3
AUTHORITY_SECONDS = 2
SETTINGS = {
    "CAPWARD_LIVENESS_SECONDS": LIVENESS_SECONDS,
    "CAPWARD_AUTHORITY_SECONDS": AUTHORITY_SECONDS,
    "CAPWARD_EVIDENCE_BYTES": 1_000_000,  # archived twice a minute, so also during faults
} | {name.upper(): str(value).lower() for name, value in STRICT_FLAGS.items()}
ON_BOTH = (("kill", "worker"), ("pause", "worker"), ("fill", "evidence"))
LONG_SHARE = 0.35  # of kills and pauses, which outlast the heartbeat limit
ELECTION_SECONDS = 12  # a node that stays away this long has been replaced as leader
UNGUARDED = Path(__file__).with_name("unguarded")


class Options(msgspec.Struct, frozen=True):
    seed: int = 1
    cluster: bool = False
    replicas: int = 1
    rate: float = 20  # jobs a second
    without: tuple[str, ...] = ()  # guards; see unguarded/sitecustomize.py
    placed: bool = False  # the busiest topic names an enforced policy
    last_patience: float = PATIENCE_SECONDS  # for work to resume and end after the last fault


def plan(seed, count, cluster=False, only=()):
    """Every kind of fault comes once, in a random order, before any comes again."""
    dice = random.Random(seed)
    kinds = [*(Clustered if cluster else Single).faults, *ON_BOTH]
    kinds = [kind for kind in kinds if not only or set(kind) & set(only) or "-".join(kind) in only]
    rounds = (dice.sample(kinds, len(kinds)) for _ in range(count))
    faults = []
    for kind, target in itertools.islice(itertools.chain.from_iterable(rounds), count):
        seconds = dice.uniform(0.3, 2) if kind == "pause" else 0
        if kind in ("kill", "pause") and dice.random() < LONG_SHARE:
            least = ELECTION_SECONDS if target == "leader" else LIVENESS_SECONDS + 0.5
            seconds = least + dice.uniform(0, 2)
        faults.append(Fault(kind, target, round(seconds, 1)))
    return faults


def run(directory, faults, options, tell=lambda line: None):
    """Return the history, which is also left in `directory` with the mesh's data and logs."""
    env = dict(SETTINGS)
    if options.without:
        env |= {"PYTHONPATH": UNGUARDED, "REMOVED_GUARDS": ",".join(options.without)}
    stage = (Clustered if options.cluster else Single)(directory / "mesh", env, options.replicas)
    history = History(options.seed, LIVENESS_SECONDS, AUTHORITY_SECONDS)
    try:
        with stage.mesh:
            asyncio.run(Run(directory, stage, history, options, tell).play(faults))
            if options.cluster:
                stage.keep_stream_states()
            if "Traceback" in stage.mesh.logs():
                history.troubles.append("a service has logged a traceback")
    finally:
        history.save(directory / "history.json")
    return history


class Run:
    def __init__(self, directory, stage, history, options, tell):
        self._directory = directory
        self._stage = stage
        self._history = history
        self._patience = PATIENCE_SECONDS
        self._options = options
        self._tell = tell
        self._dice = random.Random(options.seed)
        self._tasks = set()
        self._admin = Admin(stage.mesh.connection, history)

    def _spawn(self, work):
        def done(task):
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._history.troubles.append(f"{work.__qualname__} raised {error!r}")

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
        return task

    async def play(self, faults):
        history, diary = self._history, self._directory / "diary.jsonl"
        diary.touch()
        stop = asyncio.Event()  # SIGTERM ends the run early, with a history that can be judged
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        async with AsyncExitStack() as stack:
            load = await self._begin(stack, diary)
            going = await self._resumed()
            for number, fault in enumerate(faults, 1):
                if not going or stop.is_set():
                    break
                await asyncio.sleep(self._dice.uniform(0, 0.5))
                try:
                    await self._strike(fault)
                except AssertionError as error:  # the history may still show why
                    history.troubles.append(f"{fault} could not be played: {error}")
                    break
                if number == len(faults):
                    self._patience = self._options.last_patience
                going = await self._resumed()
                waited = time.time() - fault.ended
                self._tell(f"{time.strftime('%T')} {number}: {fault}; waited {waited:.1f} s")
                self._spawn(self._keep_checkpoint())
            if len(history.faults) < len(faults) and not stop.is_set():
                history.troubles.append(f"the run stopped after {len(history.faults)} faults")
            load.stop()
            await self._settle(load)
            worker.read_diary(diary, history)
            await end(list(self._tasks), patience=2)
            await self._read_mesh()

    async def _begin(self, stack, diary):
        mesh, history, admin = self._stage.mesh, self._history, self._admin
        logins, log = mesh.connection, logging.getLogger("faults")
        collector = Logins(mesh.service_env("evidence")["CAPWARD_NATS_URL"])
        inside = Connection(
            collector, "faults", log, inbox_prefix=subjects.inbox_prefix("evidence")
        )
        stack.push_async_callback(admin.http.aclose)
        stack.push_async_callback(inside.close)
        await inside.open(wait_forever=True)
        names = (DEFAULT_TENANT, *tenants.NAMES)
        operator, *confined = everybody = [
            tenants.Tenant(name, admin, history, self._spawn) for name in names
        ]
        for tenant in everybody:
            await tenant.open(stack, logins)
        fleet = self._fleet = Fleet(logins, admin, history, diary, self._spawn)
        stack.callback(fleet.stop)
        stack.push_async_callback(lambda: end(list(self._tasks), patience=2))
        witness = Witness(operator.nats, inside.nats, history)
        await witness.open()
        self._spawn(witness.read_stream())
        for tenant in confined:
            await tenant.watch()
        await tenants.look_up_outcomes(operator, confined, history.seed, self._spawn)
        load = Load(everybody, admin, history, self._spawn)
        if placed := self._options.placed:
            await placing.enforce(admin, logins.nats["worker"])
        await load.register(placing.NAME if placed else "")
        await fleet.start(placed)
        load.start(self._options.rate)
        return load

    async def _within_patience(self, condition):
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while not await condition():
                    await asyncio.sleep(0.2)
                return True
        return False

    async def _resumed(self):
        """Whether work that begins from now on gets done."""
        history = self._history
        known = {
            name: len(getattr(history, name)) for name in ("submissions", "endings", "changes")
        }

        async def by_every_way():
            news = {name: getattr(history, name)[count:] for name, count in known.items()}
            return all(checker.finished_work(msgspec.structs.replace(history, **news)).values())

        return await self._within_patience(by_every_way)

    async def _strike(self, fault):
        fault.began = time.time()
        if fault.target == "worker":
            await self._fleet.strike(fault.kind, fault.seconds)
        elif fault.kind == "fill":
            await self._fill()
        else:
            await asyncio.to_thread(self._stage.strike, fault, self._dice)
        fault.ended = fault.recovered = time.time()
        if isinstance(self._stage, Clustered) and fault.target in Clustered.NODES:
            await self._within_patience(lambda: asyncio.to_thread(self._stage.has_leaders))
            fault.recovered = time.time()
        self._history.faults.append(fault)

    async def _fill(self):
        """Block the archive as a full disk would, spend the budget, and then make room."""
        admin, history = self._admin, self._history
        spare, _ = await admin.enrol("spare", [])
        obstacle = self._stage.mesh.directory / "data" / "archive" / ".draft"

        async def blocked():
            with suppress(FileExistsError):  # a segment is being written
                obstacle.touch(exist_ok=False)
            return obstacle.is_file()

        async def full():
            bodies = [{"event": event(filler="x" * 15_000)} for _ in range(10)]
            calls = (admin.call("POST", "/evidence/events", json=body) for body in bodies)
            return any(each and each.status_code == 429 for each in await asyncio.gather(*calls))

        async def refusing():
            return any(each.refusal == "overloaded" for each in history.submissions[first:])

        async def revoking():
            await admin.revoke(spare)
            return True

        first = len(history.submissions)
        for step in (blocked, full, refusing, revoking):
            if not await self._within_patience(step):
                history.troubles.append(f"at the evidence budget, it was never {step.__name__}")
        obstacle.unlink()
        await admin.insist("POST", "/evidence/archive")

    async def _keep_checkpoint(self):
        if (answer := await self._admin.call("GET", "/evidence/checkpoint")) is not None:
            self._history.checkpoints.append(answer.raise_for_status().text)

    async def _settle(self, load):
        """Until every job has ended, and the log has caught up with that."""

        async def quiet():
            if load.open:
                return False
            states = await self._admin.job_states()
            if not set(states.values()) <= checker.TERMINAL:
                return False
            query = {"kind": "job.dispatch", "limit": 1}
            answer = await self._admin.insist("GET", "/evidence/incomplete", params=query)
            return not answer.json()["items"]

        await self._within_patience(quiet)

    async def _read_mesh(self):
        """The log comes last, so that it has the outcome of each job that is seen to have ended."""
        history, admin, export = self._history, self._admin, self._directory / "export"

        async def read(path):
            return (await admin.insist("GET", path)).json()

        history.states = await admin.job_states()
        history.topics = [topic["name"] for topic in (await read("/topics"))["items"]]
        credentials = (await read("/workers/credentials"))["items"]
        history.revoked = {each["worker_id"]: "revoked_at" in each for each in credentials}
        history.alert = (await read("/evidence?limit=1"))["alert"] or ""
        done = await asyncio.to_thread(self._stage.mesh.cli, "evidence", "export", "--out", export)
        assert done.returncode == 0, done.stderr
        history.key = (export / KEY).read_text()
        history.checkpoints.append((export / CHECKPOINT).read_text())
        history.leaves = (export / RECORDS).read_text().split("\n")[:-1]
