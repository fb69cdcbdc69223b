"""`plan`, `apply` and `status`. Each returns the report that `--json` prints."""

import errno
import os
from collections.abc import Callable, Iterator
from typing import Any, Final

from capward_host import applying, removals, store
from capward_host.atomic_changes import AtomicChanges
from capward_host.declaration import SERVICE, Declaration, parse
from capward_host.faults import Code, Fault, RefusedError, refusal
from capward_host.store import DurableStore, State, Store
from capward_host.systemd import RELOAD, DryRunSystemctl, Systemctl
from capward_host.tree import DryRunTree, Tree

REPORT_VERSION: Final = 1
IDLE_ACTIONS: Final = ("leave", "keep", "forget")  # reported, but nothing on the machine changes

Report = dict[str, Any]


def _report(command: str | None, outcome: str, given: Declaration | None = None) -> Report:
    return {
        "version": REPORT_VERSION,
        "command": command,
        "outcome": outcome,
        "host": given.host if given else None,
        "serial": given.serial if given else None,
        "digest": given.digest if given else None,
        "faults": [],
    }


def refused(command: str | None, error: RefusedError, given: Declaration | None = None) -> Report:
    faults = [fault._asdict() for fault in error.faults]
    counts = {"changed": 0, "unchanged": 0, "steps": []}
    return _report(command, "refused", given) | {"faults": faults} | counts


def _store_faults(state: State, root: str | None, serial: int | None) -> Iterator[Fault]:
    if root and state.root not in ("", root):
        yield Fault(Code.WRONG_ROOT, f"this store belongs to the root {state.root}, not {root}")
    if state.applied and serial is not None and serial < state.applied["serial"]:
        message = f"serial {serial} is older than {state.applied['serial']}, the last applied"
        yield Fault(Code.OLD_SERIAL, message)


def _parse(data: bytes, identity: str | None, root: str, folder: str) -> Declaration:
    try:
        return parse(data, identity)
    except RefusedError as error:
        try:
            more = tuple(_store_faults(Store(folder).state, root, error.serial))
        except RefusedError as damage:
            more = damage.faults
        raise RefusedError(error.faults + more) from None


def _paths_inside_store(given: Declaration, tree: Tree, folder: str) -> Iterator[Fault]:
    if (own := tree.inside(folder)) is not None:
        for position, place in enumerate(applying.places(given, tree)):
            resource = given.resources[position]
            if resource.type != SERVICE and place.startswith(f"{own}/"):
                message = f"{place} is inside the host's own state"
                yield Fault(Code.BAD_PATH, message, resource.id, position)


def _unusable(folder: str, error: OSError) -> RefusedError:
    return refusal(Code.UNREADABLE, f"{folder} cannot be used: {error.strerror}")


def converge(
    command: str,
    data: bytes,
    root: str,
    folder: str,
    identity: str | None = None,
    systemctl: str = "systemctl",
    on_stderr: Callable[[str], None] | None = None,
) -> Report:
    """`command` is "plan" or "apply". `on_stderr` gets the output of a failing systemctl."""
    real, given = command == "apply", None
    root, folder = os.path.realpath(root), os.path.realpath(folder)
    try:
        given = _parse(data, identity, root, folder)
        if not os.path.isdir(root):
            raise refusal(Code.WRONG_ROOT, f"the root {root} is not a directory")
        if faults := list(_paths_inside_store(given, Tree(root), folder)):
            raise RefusedError(faults)
        if real:
            store.make_folder(folder)
        with store.locked(folder, exclusive=real, seconds=store.LOCK_SECONDS) as had:
            if not had:
                raise refusal(Code.BUSY, f"another capward-host is using {folder}. Try again.")
            kept = (DurableStore if real else Store)(folder)
            if faults := list(_store_faults(kept.state, root, given.serial)):
                raise RefusedError(faults)
            tree = (Tree if real else DryRunTree)(root)
            services = (Systemctl if real else DryRunSystemctl)(systemctl)
            run = applying.ApplyRun(given, tree, kept, services)
            run.run()
    except RefusedError as error:
        return refused(command, error, given)
    except OSError as error:
        report = refused(command, _unusable(folder, error), given)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # nobody's input is wrong
            report["outcome"], report["faults"][0]["code"] = "failed", Code.IO_ERROR
        return report
    if on_stderr and run.stderr:
        on_stderr(run.stderr)
    outcome = "failed" if run.faults else "applied" if real else "planned"
    return _report(command, outcome, given) | {
        "faults": [fault._asdict() for fault in run.faults],
        "changed": sum(step.action not in IDLE_ACTIONS for step in run.steps),
        "unchanged": run.unchanged,
        "steps": [step._asdict() for step in run.steps],
    }


def status(folder: str, root: str | None = None) -> Report:
    """Waits for nothing and writes nothing."""
    try:
        with store.locked(folder, exclusive=False, seconds=0) as idle:
            kept = Store(folder)
            state = kept.state
            if faults := list(_store_faults(state, root and os.path.realpath(root), None)):
                raise RefusedError(faults)
            AtomicChanges(DryRunTree(state.root), kept).finish_pending()
    except RefusedError as error:
        return refused("status", error)
    except OSError as error:
        return refused("status", _unusable(folder, error))
    report = _report("status", "new") | (state.attempt or {})
    owned = [
        {"id": entry.id, "type": entry.type, "target": entry.place}
        | ({"started": entry.started, "enabled": entry.enabled} if entry.type == SERVICE else {})
        for entry in removals.in_order(state)
    ]
    return report | {
        "outcome": report["outcome"] if idle else "applying",
        "applied": state.applied,
        "root": state.root or None,
        "footprint": owned,
        "restarts_owed": [unit for unit in state.owed if unit != RELOAD],
    }
