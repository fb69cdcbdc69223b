"""Bodies and query strings, as typed values or as a refusal that names the fault."""

import codecs
import difflib
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, Final, TypeVar
from urllib.parse import parse_qsl

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.base.units import MIB
from capward.mesh.protocol.limits import JSON_DEPTH, PACKET_BYTES, PAYLOAD_BYTES
from capward.mesh.protocol.names import quoted

T = TypeVar("T")

BODY_BYTES: Final = PAYLOAD_BYTES + PACKET_BYTES  # the largest payload and the largest request
PAGE_ITEMS: Final = 1000
_FAULT_CHARS: Final = 300  # the parser's message may quote the input

Limit = Annotated[int, msgspec.Meta(ge=1, le=PAGE_ITEMS, description="The most items to return.")]
Cursor = Annotated[
    int, msgspec.Meta(ge=0, le=2**63 - 1, description="The `next_cursor` of the page before.")
]
Filter = Annotated[str, msgspec.Meta(max_length=1024)]


class DryRun(msgspec.Struct, frozen=True):
    dry_run: bool = False


async def read_body(
    chunks: AsyncIterator[bytes], declared: str, oversized: Code, limit: int
) -> bytes:
    """Refuse as soon as the body is known to be too large, without waiting for its end."""
    advice = f" A payload may have {PAYLOAD_BYTES // MIB} MiB." * (limit == BODY_BYTES)
    refusal = RefusedError(oversized, f"the body is larger than {limit // MIB} MiB.{advice}")
    if declared.isdecimal() and int(declared) > limit:
        raise refusal
    data = bytearray()
    async for chunk in chunks:
        data += chunk
        if len(data) > limit:
            raise refusal
    return bytes(data).removeprefix(codecs.BOM_UTF8)


def parse_body(data: bytes, kind: type[T], malformed: Code = Code.INVALID_REQUEST) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise _invalid("the body", error, kind) from None
    except msgspec.DecodeError as error:
        raise RefusedError(malformed, f"the body is not JSON ({error})") from None
    except UnicodeError:
        raise RefusedError(malformed, "the body is not UTF-8 text") from None
    except RecursionError:
        raise RefusedError(
            Code.PAYLOAD_TOO_DEEP, f"the body nests deeper than {JSON_DEPTH} levels"
        ) from None


def parse_query(query: bytes, kind: type[T]) -> T:
    """A parameter with an empty value counts as absent."""
    try:
        return msgspec.convert(dict(parse_qsl(query.decode("latin-1"))), kind, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid("the query", error, kind) from None


def parse_form(data: bytes, content_type: str, kind: type[T]) -> T:
    """A multipart body. A field of type `bytes` is a file."""
    from multipart import (
        MultipartError,
        MultipartSegment,
        PushMultipartParser,
        parse_options_header,
    )

    media, options = parse_options_header(content_type)
    parts: dict[str, bytes] = {}
    try:
        if media != "multipart/form-data":
            raise MultipartError("it has another Content-Type")
        with PushMultipartParser(options.get("boundary", ""), max_segment_count=32) as parser:
            for event in parser.parse(data):
                if isinstance(event, MultipartSegment):
                    parts[name := event.name or ""] = b""
                elif event:
                    parts[name] += bytes(event)
    except MultipartError as error:
        raise RefusedError(
            Code.INVALID_REQUEST, f"the body is not multipart/form-data: {error}"
        ) from None
    files = {field.name for field in msgspec.structs.fields(kind) if field.type is bytes}  # type: ignore[arg-type]
    fields = {
        n: v if n in files else v.decode(errors="replace").lower() for n, v in parts.items() if v
    }
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid("the form", error, kind) from None


def _invalid(what: str, error: msgspec.ValidationError, kind: Any) -> RefusedError:
    unknown = re.fullmatch(r"Object contains unknown field `(.*)`", str(error), re.DOTALL)
    if not unknown:
        fault = str(error)[:_FAULT_CHARS]
        return RefusedError(Code.INVALID_REQUEST, f"{what} is not valid: {fault}")
    name, known = unknown[1][:_FAULT_CHARS], kind.__struct_fields__
    close = difflib.get_close_matches(name, known, 1)
    advice = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
    return RefusedError(Code.INVALID_REQUEST, f"{what} has no field {quoted(name)}. {advice}")
