"""The node host on many files in a temporary root. Each time is of a whole process."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Final

from capward.errors import UnavailableError
from capward_cli import output
from capward_cli.nodes import bundle

FOLDERS: Final = 100
FILE_BYTES: Final = 1024
ROUNDS: Final = 5


def _path(number: int) -> str:
    return f"/etc/app/part-{number % FOLDERS}/{number}.conf"


def _file(number: int) -> dict[str, Any]:
    content = f"{number}\n".rjust(FILE_BYTES, "#")
    return {"id": f"file-{number}", "type": "file", "path": _path(number), "content": content}


def _seconds(folder: Path, command: str, files: int, changes: int) -> float:
    resources = [_file(number) for number in range(files)]
    declaration = {"version": 1, "host": "bench", "serial": 1, "resources": resources}
    (folder / "node.json").write_text(json.dumps(declaration))
    words = (command, "node.json", "--root", "root", "--state", "state", "--json")
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-I", "-S", "host.pyz", *words], cwd=folder, capture_output=True
    )
    taken = time.perf_counter() - started
    report = json.loads(done.stdout or "{}")
    if done.returncode or report["changed"] != changes:
        cause = report.get("faults") or f"{report.get('changed')} changes, not {changes}"
        raise UnavailableError(f"the host's {command} went wrong: {cause}")
    return round(taken, 2)


def run(files: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="capward-") as name:
        folder = Path(name)
        (folder / "host.pyz").write_bytes(bundle.build())
        paths = [folder / f"root{_path(number)}" for number in range(files)]
        for path in paths[:FOLDERS]:
            path.parent.mkdir(parents=True)
        output.note(f"writing {files} files")
        found = {"files": files, "first_apply_s": _seconds(folder, "apply", files, files)}
        again = [_seconds(folder, "apply", files, 0) for _ in range(ROUNDS)]
        found |= {"unchanged_apply_s": statistics.median(again), "slowest_unchanged_s": max(again)}
        paths[-1].write_text("drift")
        found["plan_s"] = _seconds(folder, "plan", files, 1)
        found["mend_one_s"] = _seconds(folder, "apply", files, 1)
        found["remove_all_s"] = _seconds(folder, "apply", 0, files)
    return found
