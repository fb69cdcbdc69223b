"""The oldest NATS server that a mesh runs on."""

import re
from typing import Final

FLOOR: Final = (2, 10)  # the first with the auth callout, through which parties log in
FLOOR_TEXT: Final = ".".join(map(str, FLOOR))


def is_supported(version: str) -> bool:
    """`version` is any text that holds one, such as `nats-server: v2.10.27`."""
    found = re.search(r"(\d{1,9})\.(\d{1,9})", version, re.ASCII)
    return found is not None and (int(found[1]), int(found[2])) >= FLOOR
