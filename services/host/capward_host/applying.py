"""The steps of an apply. A plan takes the same steps as a dry run."""

import grp
import os
import pwd
from contextlib import suppress
from typing import Any, NamedTuple

from capward_host import removals, systemd
from capward_host.atomic_changes import AtomicChanges
from capward_host.declaration import DIRECTORY, FILE, SERVICE, Declaration, PathResource, Service
from capward_host.faults import Code, Fault, StepError, quoted
from capward_host.store import Entry, Store
from capward_host.systemd import RELOAD, Systemctl
from capward_host.tree import LINK, Access, Tree


class Step(NamedTuple):
    action: str
    id: str | None
    type: str | None
    target: str | None  # a path or a unit
    detail: str = ""


def place_of(resource: PathResource | Service, tree: Tree) -> str:
    if isinstance(resource, Service):
        return resource.unit
    parent, _, name = resource.path.rpartition("/")
    return f"{tree.resolve(parent)}/{name}"


def places(declaration: Declaration, tree: Tree) -> list[str]:
    """A path that cannot be resolved stands for itself here, and fails at its own step."""
    found = []
    for resource in declaration.resources:
        try:
            found.append(place_of(resource, tree))
        except (StepError, OSError):
            assert isinstance(resource, PathResource)
            found.append(resource.path)
    return found


class ApplyRun:
    def __init__(
        self, declaration: Declaration, tree: Tree, store: Store, systemctl: Systemctl
    ) -> None:
        self.steps: list[Step] = []
        self.unchanged = 0
        self.faults: list[Fault] = []
        self.stderr = ""
        self._declaration = declaration
        self._tree = tree
        self._store = store
        self._state = store.state
        self._systemctl = systemctl
        self._changes = AtomicChanges(tree, store)
        self._subject: tuple[str | None, str | None, str | None] = (None, None, None)
        self._position: int | None = None
        self._done: set[str] = set()
        self._accounts: dict[tuple[str, str], int] = {}
        self._watchers: dict[str, list[str]] = {}
        for resource in declaration.resources:
            if isinstance(resource, Service):
                for name in resource.restart_on:
                    self._watchers.setdefault(name, []).append(resource.unit)

    def run(self) -> None:
        """Take the steps up to the first that fails, and store how it ended."""
        given, state = self._declaration, self._state
        named: dict[str, Any] = {"host": given.host, "serial": given.serial, "digest": given.digest}
        state.root = self._tree.root
        state.attempt = named | {"outcome": "interrupted", "faults": []}
        try:
            self._converge()
            state.applied = named
        except (StepError, OSError) as error:
            self._fail(error)
            with suppress(OSError):  # or else the next apply does it
                self._changes.finish_pending()
        faults = [fault._asdict() for fault in self.faults]
        state.attempt = named | {"outcome": "failed" if faults else "applied", "faults": faults}
        try:
            self._store.close()
        except OSError as error:
            self._begin(None)
            self._fail(error)

    def _begin(self, subject: Entry | None, position: int | None = None) -> None:
        self._subject = (subject.id, subject.type, subject.place) if subject else (None, None, None)
        self._position = position

    def _add_step(self, action: str, detail: str = "") -> None:
        self.steps.append(Step(action, *self._subject, detail))

    def _fail(self, error: StepError | OSError) -> None:
        name, _, target = self._subject
        if isinstance(error, StepError):
            code, message, self.stderr = error.code, error.message, error.stderr
        else:
            code = Code.CONFLICT if isinstance(error, FileExistsError) else Code.IO_ERROR
            message = f"{target}: {error.strerror}" if target else str(error.strerror)
        self.faults.append(Fault(code, message, name, self._position))

    def _converge(self) -> None:
        state, resources = self._state, self._declaration.resources
        if state.intent:
            self._changes.finish_pending()
            self._store.close()  # so that the next record starts from a snapshot with the new order
        placed = places(self._declaration, self._tree)
        wanted = {place: resources[position] for position, place in enumerate(placed)}
        first, moved, last = removals.schedule(state, wanted)
        early = [each.place for each in reversed(first)]
        others = {*placed, *early}
        later = [each.place for each in removals.in_order(state) if each.place not in others]
        state.order = later + placed + early
        has_services = SERVICE in [each.type for each in resources] + [each.type for each in first]
        for entry in first:
            self._remove(entry)
        taken: dict[str, str] = {}
        for position, resource in enumerate(resources):
            place, before = placed[position], len(self.steps)
            self._begin(Entry(place, resource.id, resource.type), position)
            if isinstance(resource, Service):
                self._service(resource)
            elif (other := taken.setdefault(place, resource.id)) != resource.id:
                raise StepError(Code.CONFLICT, f"through a link, {other} is at {place} too")
            else:
                self._path(resource, moved.get(resource.id, []))
            self.unchanged += all(step.action == "leave" for step in self.steps[before:])
            self._done.add(resource.id)
            for entry in moved.get(resource.id, ()):
                if entry.type == FILE:
                    self._remove(entry)
        for entry in last:
            self._remove(entry)
        self._begin(None)
        if has_services:
            self._reload()
        state.owed = [each for each in state.owed if each == RELOAD]
        state.order = [each.place for each in last[::-1] if each.place in state.entries] + placed

    def _restarts_for(self, name: str, place: str) -> list[str]:
        return self._watchers.get(name, []) + [RELOAD] * systemd.reads(place)

    def _account(self, kind: str, name: str | int | None, default: int) -> int:
        if not isinstance(name, str):
            return default if name is None else name
        if (kind, name) not in self._accounts:
            try:
                number = pwd.getpwnam(name).pw_uid if kind == "user" else grp.getgrnam(name).gr_gid
            except KeyError:
                raise StepError(Code.UNKNOWN_OWNER, f"there is no {kind} {name!r}") from None
            self._accounts[kind, name] = number
        return self._accounts[kind, name]

    def _path(self, resource: PathResource, earlier: list[Entry]) -> None:
        tree, place = self._tree, place_of(resource, self._tree)
        entry, own = Entry(place, resource.id, resource.type), self._state.entries.get(place)
        found = tree.look(place, resource.content if own else None)
        if own and (found is None or found.type != own.type or own.type != resource.type):
            if found is None or found.type != own.type:
                self._store.record(drop=place)
            own = None
        if found and not own:
            linked = (resource.type, found.type) == (DIRECTORY, LINK)
            at = tree.resolve(resource.path) or "/" if linked else place
            if resource.type == FILE or not tree.is_a(DIRECTORY, at):
                why = "is not empty" if place in self._state.entries else "the host did not make"
                raise StepError(Code.CONFLICT, f"{place} is a {found.type} that {why}")
            return self._add_step("leave", "it was there before")
        uid = self._account("user", resource.owner, os.geteuid())
        access = Access(resource.mode, uid, self._account("group", resource.group, os.getegid()))
        owes = self._restarts_for(resource.id, place)
        if found is None:
            if not tree.is_a(DIRECTORY, parent := place.rpartition("/")[0] or "/"):
                message = f"there is no directory {parent}. Declare it before {place}."
                raise StepError(Code.NO_PARENT, message)
            self._changes.write(entry, resource.content, access, owes, replace=False)
            return self._add_step("move", earlier[0].place) if earlier else self._add_step("create")
        fields = zip(("mode", "owner", "group"), access, found.access, strict=True)
        drift = [name for name, should, actual in fields if should != actual]
        if resource.type == FILE and not found.same_content:
            drift.insert(0, "content")
        if drift and resource.type == FILE:
            # Never in place: a reader sees one version whole, and a hard link is not reached.
            self._changes.write(entry, resource.content, access, owes, replace=True)
        elif drift:
            self._store.record(put=entry, owe=owes)
            tree.set_access(place, access)
        elif own != entry:
            self._store.record(put=entry, sync=False)
        return self._add_step("update", ", ".join(drift)) if drift else None

    def _remove(self, entry: Entry) -> None:
        self._begin(entry)
        if entry.type == SERVICE:
            return self._undo_service(entry)
        found = self._tree.look(entry.place)
        if found is None or found.type != entry.type:
            self._store.record(drop=entry.place, owe=self._restarts_for("", entry.place))
            why = f"a {found.type} took its place" if found else "it is gone"
            return self._add_step("forget", why)
        if entry.type == DIRECTORY and (names := self._tree.names(entry.place)):
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            return self._add_step("keep", f"it holds {quoted(min(names))}{more}")
        self._changes.remove(entry, self._restarts_for("", entry.place))
        if entry.place in self._state.entries:
            return self._add_step("keep", "something was just put in it")
        return self._add_step("remove")

    def _reload(self) -> None:
        if RELOAD in self._state.owed:
            self._systemctl.do(RELOAD)
            self._store.record(paid=RELOAD)
            self.steps.append(Step("reload", None, None, None))

    def _record_service(self, entry: Entry, **change: Any) -> None:
        """A service is in the footprint only while there is something to undo."""
        owned = entry if entry.started or entry.enabled else None
        if owned != self._state.entries.get(entry.place):
            change |= {"put": entry} if owned else {"drop": entry.place}
        if change:
            self._store.record(**change)

    def _run_systemctl(self, verb: str, before: Entry, after: Entry) -> Entry:
        """Ownership is stored before a start or enable, and dropped after a stop or disable."""
        unit, claims = before.place, verb in ("start", "enable")
        owes = self._watchers.get(before.id, []) if verb in ("start", "restart") else []
        self._record_service(after if claims else before, owe=owes)
        try:
            self._systemctl.do(verb, unit)
        except StepError:
            took = self._systemctl.is_running if verb == "start" else self._systemctl.is_enabled
            with suppress(StepError):
                if claims and not took(unit):
                    self._record_service(before)
            raise
        self._add_step(verb)
        self._record_service(after)
        return after

    def _service(self, service: Service) -> None:
        if late := [name for name in service.restart_on if name not in self._done]:
            message = f"'restart_on' names {late[0]}. Declare that before this service."
            raise StepError(Code.WRONG_ORDER, message)
        self._reload()
        unit = service.unit
        entry = self._state.entries.get(unit, Entry(unit, "", SERVICE))._replace(id=service.id)
        if service.enabled is not None:
            if self._systemctl.is_enabled(unit) not in (None, service.enabled):
                verb = "enable" if service.enabled else "disable"
                entry = self._run_systemctl(verb, entry, entry._replace(enabled=service.enabled))
            entry = entry._replace(enabled=entry.enabled and service.enabled)
        if self._systemctl.is_running(unit) != service.running:
            verb = "start" if service.running else "stop"
            entry = self._run_systemctl(verb, entry, entry._replace(started=service.running))
        elif service.running and unit in self._state.owed:
            self._run_systemctl("restart", entry, entry)
        entry = entry._replace(started=entry.started and service.running)
        self._record_service(entry, **({"paid": unit} if unit in self._state.owed else {}))

    def _undo_service(self, entry: Entry) -> None:
        before = len(self.steps)
        if entry.started and self._systemctl.is_running(entry.place):
            entry = self._run_systemctl("stop", entry, entry._replace(started=False))
        if entry.enabled and self._systemctl.is_enabled(entry.place):
            entry = self._run_systemctl("disable", entry, entry._replace(enabled=False))
        self._record_service(Entry(entry.place, entry.id, SERVICE))
        if len(self.steps) == before:
            self._add_step("forget", "there is nothing to undo")
