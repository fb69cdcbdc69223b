"""Taking a backup of a running mesh. It only reads.

The registry is read before the checkpoint is signed. An intent is stored before its change,
so the log in a backup accounts for all of the authority in it.
"""

import asyncio
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import msgspec

from capward.errors import UnavailableError
from capward.mesh.base.environment import lookup
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.connect import connection_file, tls
from capward.mesh.log import checkpoints, export_files
from capward.mesh.log.checkpoints import BrokenLogError
from capward_cli import audit
from capward_cli.api import Api
from capward_cli.backup import bundle, contents, registry_source
from capward_cli.exits import InputError
from capward_cli.local.folder import Folder, decode_state
from capward_registry.store import stored_keys
from capward_registry.store.storage import REPORTS_KEY

TRIES: Final = 3  # for a checkpoint during which the registry stands still


def take(folder: Folder, path: Path, redis_url: str = "") -> dict[str, Any]:
    """The file appears only once it is whole, on disk and read back."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists. Name a new file.")
    if not folder.state_file.exists():
        raise InputError(f"{folder.path} holds no mesh. Name its folder with --dir.")
    state_text = folder.state_file.read_bytes()
    state = decode_state(state_text, folder.state_file)
    if not folder.connection_file.exists():
        raise UnavailableError(
            f"the mesh in {folder.path} is stopped. Start it, or copy the whole folder instead."
        )
    logins = connection_file.read(folder.path)
    ca = tls.ca_from(os.environ) or logins.tls_ca
    read = registry_source.choose(folder, state, logins, redis_url, ca)
    api_url = lookup(os.environ, "CAPWARD_URL") or logins.api_url
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with (
            Api(api_url, lookup(os.environ, "CAPWARD_API_KEY") or logins.api_key, ca) as api,
            bundle.create(draft) as writer,
        ):
            key = api.text("/evidence/key")
            if not contents.signs(state, key.decode()):
                raise InputError(
                    f"the log at {api.url} is not signed with the secret in {folder.state_file}. "
                    "Check CAPWARD_URL, and the evidence service's CAPWARD_EVIDENCE_KEY."
                )
            taken, entries, note, exact = _consistent_snapshot(api, read)
            alert = api.get("/evidence", {"limit": 1})["alert"]
            signed = checkpoints.checked(note.decode(), key.decode())
            writer.add(bundle.STATE, [state_text])
            if all((folder.path / name).exists() for name in bundle.CA_FILES):
                for name in bundle.CA_FILES:
                    writer.add(name, [(folder.path / name).read_bytes()])
            writer.add(bundle.REGISTRY, map(_line, entries))
            writer.add(bundle.KEY, [key])
            writer.add(bundle.CHECKPOINT, [note])
            writer.add(bundle.RECORDS, audit.leaves(api, signed.size))
            writer.add(bundle.BATCHES, map(_line, _batches(api, signed.size)))
            writer.seal(taken)
        with bundle.read(draft) as written:
            summary = contents.Contents(written).check()
        if os.path.lexists(path):
            raise InputError(f"{path} has appeared meanwhile. Name a new file.")
        export_files.move(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    return {"file": str(path), **summary, "exact": exact, "alert": alert}


def _consistent_snapshot(
    api: Api, read: registry_source.Read
) -> tuple[str, list[stored_keys.Entry], bytes, bool]:
    """The last value is false if the log may tell of changes that the entries lack."""
    after = asyncio.run(read())
    for _ in range(TRIES):
        taken, entries, note = rfc3339(now_ms()), after, api.text("/evidence/checkpoint")
        after = asyncio.run(read())
        if exact := _authority(after) == _authority(entries):
            break
    return taken, entries, note, exact


def _authority(entries: list[stored_keys.Entry]) -> list[stored_keys.Entry]:
    """Leave out nodes' reports, which change all the time and grant nothing."""
    return [entry for entry in entries if entry.key != REPORTS_KEY.encode()]


def _batches(api: Api, size: int) -> Iterator[tuple[str, int]]:
    number = 0
    while size > 0:
        if not (page := api.get("/evidence/batches", {"start": number})["items"]):
            raise BrokenLogError("the mesh has fewer batches than its records need")
        number += len(page)
        for batch_id, records in page:
            if size > 0:
                size -= records
                yield batch_id, records


def _line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"
