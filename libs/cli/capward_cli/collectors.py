"""The two collectors of node evidence that ship: `inventory` and `mock`."""

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from msgspec.structs import replace

from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.edge.placement import NodeEvidence
from capward_cli.exits import InputError

SAMPLE: Final = NodeEvidence(
    incarnation="mock",
    complete=True,
    facts={"region": "eu"},
    devices=[{"id": "gpu0", "cc_mode": "on"}],
)
_BOOT_ID: Final = "proc/sys/kernel/random/boot_id"
_PCI: Final = "sys/bus/pci/devices"
_ALLOCATABLE: Final = ("0x03", "0x12")  # PCI classes: display controllers, and accelerators


def mock(template: NodeEvidence, stated: Mapping[str, str]) -> NodeEvidence:
    """Made up, and says so in its source."""
    facts = template.facts | dict(stated)
    return replace(template, source="mock", observed_at=rfc3339(now_ms()), facts=facts)


def inventory(stated: Mapping[str, str], root: Path = Path("/")) -> NodeEvidence:
    """What the kernel says, which nothing attests. Stated facts never replace what it says."""
    observed_at = rfc3339(now_ms())
    try:
        boot_id = _line(root / _BOOT_ID)
    except OSError as error:
        raise InputError(f"the inventory needs Linux's /{_BOOT_ID}: {error.strerror}") from None
    system = platform.uname()
    facts: dict[str, Any] = {
        "hostname": system.node,
        "kernel": system.release,
        "arch": system.machine,
        "cpus": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
    }
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        facts |= {"os": release["ID"], "os_version": release.get("VERSION_ID")}
    try:
        devices, complete = _devices(root / _PCI), True
    except OSError:  # one that cannot be read could still be allocated
        devices, complete = [], False
    return NodeEvidence(
        "", "", boot_id, "inventory", observed_at, complete, dict(stated) | facts, devices
    )


def _line(path: Path) -> str:
    return path.read_text(errors="replace").strip()


def _devices(bus: Path) -> list[dict[str, Any]]:
    found = []
    for slot in sorted(bus.iterdir()) if bus.exists() else ():
        if (kind := _line(slot / "class")).startswith(_ALLOCATABLE):
            driver = slot / "driver"
            found.append(
                {
                    "id": slot.name,
                    "class": kind,
                    "vendor": _line(slot / "vendor"),
                    "model": _line(slot / "device"),
                    "driver": driver.resolve().name if driver.exists() else "",
                }
            )
    return found
