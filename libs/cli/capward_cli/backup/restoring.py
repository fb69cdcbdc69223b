"""Laying a backup out as a stopped mesh's folder. It needs no server.

`state.json` is written last. A restore that is cut off leaves data without it, which `up` refuses.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from capward.mesh.log import export_files
from capward.mesh.log.checkpoints import CheckpointSigner
from capward_cli.backup import bundle, contents
from capward_cli.backup.contents import Contents
from capward_cli.exits import InputError
from capward_cli.local.folder import Folder, make_private
from capward_evidence import restoring
from capward_registry.store import stored_keys

REDIS_FILE: Final = "appendonly.aof"  # Redis 7 and Valkey take it up on their first start
_NOT_CONTENTS: Final = ("lost+found", ".gitignore", "up.lock")


def restore(path: Path, folder: Folder, *, dry_run: bool = False) -> dict[str, Any]:
    """Nothing is written before all of the backup has been checked, and a failure is undone."""
    if not dry_run:
        _require_empty(folder)
    with bundle.read(path) as source:
        found = Contents(source)
        summary = found.check()
        if not dry_run:
            with _private(), folder.lock():
                _require_empty(folder)
                with _undone_on_failure(folder):
                    _lay_out(found, folder)
    named = CheckpointSigner(found.state.evidence_key).key != found.key
    settings = {"CAPWARD_EVIDENCE_ORIGIN": found.signed.origin} if named else {}
    directory = None if dry_run else str(folder.path)
    return {"directory": directory, **summary, "tls": bool(source.ca_files), "settings": settings}


def _require_empty(folder: Folder) -> None:
    if folder.path.exists() and (names := sorted({*os.listdir(folder.path)} - {*_NOT_CONTENTS})):
        raise InputError(
            f"{folder.path} is not empty: it has {names[0]}. Name a new folder with --dir."
        )


@contextmanager
def _private() -> Iterator[None]:
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)


@contextmanager
def _undone_on_failure(folder: Folder) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        folder.state_file.unlink(missing_ok=True)
        (folder.path / f".{folder.state_file.name}.new").unlink(missing_ok=True)
        for name in ("tls", "data"):
            shutil.rmtree(folder.path / name, ignore_errors=True)
        if isinstance(error, OSError | sqlite3.Error):
            raise InputError(f"{folder.path} cannot be written: {error}") from None
        raise


def _lay_out(found: Contents, folder: Folder) -> None:
    make_private(folder.data("redis"))
    export_files.write(folder.data("redis") / REDIS_FILE, stored_keys.commands(found.entries()))
    restoring.rebuild(
        folder.data("evidence"),
        folder.data("archive"),
        contents.signer_of(found.state, found.key),
        found.batches(),
        found.signed,
        found.bundle.manifest.taken,
    )
    for name in found.bundle.ca_files:
        make_private((folder.path / name).parent)
        export_files.write(folder.path / name, [found.bundle.whole(name)])
        if name.endswith(".pem"):
            (folder.path / name).chmod(0o644)  # public, and copied to other users' workers
    export_files.write(folder.state_file, [found.state_text])
