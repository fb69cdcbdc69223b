"""Jobs' inputs and results by pointer, for programs that have only an API key."""

import base64
import re
from typing import Final

import msgspec
from litestar import get

from capward.errors import Code, RefusedError
from capward.mesh.api.payloads import ReadPayloads
from capward.mesh.protocol import payloads
from capward.mesh.protocol.names import quoted
from capward_gateway import stored_payloads
from capward_gateway.access import READERS
from capward_gateway.calls import Call
from capward_gateway.parsing import Filter

# By a key's first part, which ends at ':' or, as in CAP's examples, at '/'.
_KINDS: Final = {"ctx": "context", "input": "context", "res": "result", "output": "result"}


class Memory(msgspec.Struct, frozen=True, omit_defaults=True):
    pointer: str
    key: str
    kind: str
    size_bytes: int
    base64: str
    text: str | None = None
    json: stored_payloads.Value = stored_payloads.ABSENT


@get("/memory", roles=(*READERS, "worker"), confined=True, errors=[404])
async def get_memory(call: Call, *, ptr: Filter = "", key: Filter = "") -> Memory:
    """Read a job's input or result, if it is the tenant's. No other key is served."""
    pointer = ptr or payloads.pointer(key)
    if not (key := payloads.key_of(pointer)):
        raise RefusedError(Code.INVALID_POINTER, f"ptr must be {payloads.SCHEME} and a key")
    if (kind := _KINDS.get(re.split("[:/]", key)[0])) is None:
        raise RefusedError(Code.FORBIDDEN, f"{quoted(key)} is no job's input or result")
    (data,) = await call.ask(ReadPayloads([pointer], call.tenant))
    if not data:
        raise RefusedError(Code.NOT_FOUND, f"nothing is stored at {quoted(key)}, or it has expired")
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = None
    encoded = base64.b64encode(data).decode()
    return Memory(pointer, key, kind, len(data), encoded, text, stored_payloads.as_json(data))
