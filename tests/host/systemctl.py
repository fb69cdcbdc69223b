"""A stand-in for systemctl: `python systemctl.py FILE VERB [UNIT]`, with its units in FILE."""

import json
import sys
import time
from pathlib import Path


def fresh():
    return {"running": [], "enabled": [], "broken": [], "static": [], "log": []}


def answer(units, verb, unit=None):
    """The exit code and the output."""
    if verb == "is-active":
        return (0, "active") if unit in units["running"] else (3, "inactive")
    if verb == "is-enabled":
        if unit in units["static"]:
            return 0, "static"
        return (0, "enabled") if unit in units["enabled"] else (1, "disabled")
    units["log"].append(f"{verb} {unit}" if unit else verb)
    if verb in ("start", "restart") and unit in units["broken"]:
        return 1, ""
    if verb != "daemon-reload":
        key = "enabled" if verb in ("enable", "disable") else "running"
        on = {"start": True, "restart": True, "enable": True, "stop": False, "disable": False}[verb]
        units[key] = sorted({*units[key], unit} if on else set(units[key]) - {unit})
    return 0, ""


if __name__ == "__main__":
    file = Path(sys.argv[1])
    while file.with_suffix(".hold").exists():
        file.with_suffix(".held").touch()
        time.sleep(0.01)
    units = json.loads(file.read_text())
    code, said = answer(units, *sys.argv[2:])
    file.write_text(json.dumps(units))
    print(said)
    if code == 1 and not said:
        print("Job failed: \x1b[31mit is broken", file=sys.stderr)
    sys.exit(code)
