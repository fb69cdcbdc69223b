"""Jobs' payloads and results, as answers show them. The values are untrusted."""

from typing import Final

import msgspec

from capward.errors import RefusedError
from capward.mesh.protocol import payloads

ABSENT: Final = msgspec.UNSET

Value = msgspec.Raw | msgspec.UnsetType


def as_json(data: bytes | None) -> Value:
    if not data:
        return ABSENT
    try:
        payloads.parse_json(data)
    except RefusedError:
        return ABSENT
    return msgspec.Raw(data)
