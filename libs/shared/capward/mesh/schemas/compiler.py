"""JSON Schemas, compiled for validating payloads.

References resolve only among the schemas passed in. `format` and the content keywords are
annotations in every draft. A violation may name a property, but never quotes a value.
"""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import islice
from typing import Any, Final, NoReturn

import jsonschema_rs
import msgspec

from capward.errors import Code, RefusedError, Violation
from capward.mesh.protocol.limits import VIOLATIONS
from capward.mesh.protocol.names import quoted
from capward.mesh.schemas import cost
from capward.mesh.schemas.cost import Metering, meter
from capward.mesh.schemas.references import ADDRESS, DRAFTS, Linked, invalid

ROOT: Final = "$"
TEXT_CHARS: Final = 300  # of a violation's path or message
# The validator builds every error before it yields one, at some 20 microseconds each.
LISTED_VALUES: Final = 5000  # a payload with more gets its first violation only
EXPLAINING_STEPS: Final = 5000

_MASK: Final = "the value"
_SORTED: Final = msgspec.json.Encoder(order="sorted")
_RULES: Final = cost.RULES | {"falseSchema": "false", "constant": "const"}
_NAMED_BY_PATH: Final = frozenset({"dependentRequired", "dependencies"})
_TOO_COSTLY: Final = Violation(
    ROOT,
    "cost",
    "checking the value against this schema takes too much work. Send a smaller or flatter "
    "value, or simplify the schema's recursion and its patterns with lookarounds.",
)
_UNEXPLAINED: Final = Violation(
    ROOT, "schema", "the value breaks the schema, and is too large or intricate to say where"
)


def digest_of(value: Any) -> str:
    """SHA-256, in hex, of the value's key-sorted JSON."""
    return hashlib.sha256(_SORTED.encode(value)).hexdigest()


def json_pointer(path: Iterable[str | int]) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path) or ROOT


def shortened(text: str) -> str:
    return text if len(text) <= TEXT_CHARS else text[: TEXT_CHARS - 3] + "..."


class CompiledSchema:
    """Safe to share between threads."""

    def __init__(
        self,
        digest: str,
        ids: frozenset[str],
        validator: jsonschema_rs.Validator,
        metering: Metering,
    ) -> None:
        self.digest = digest  # of the schema's own text, as in its SchemaEntry
        self.ids = ids  # itself and all that it refers to
        self._validator = validator
        self._metered = metering.needed
        self._name_patterns = metering.name_patterns

    def is_valid(self, value: Any, seconds: float = cost.CPU_SECONDS) -> bool:
        if not self._metered:
            return self._validator.is_valid(value)
        meter.start(seconds)
        if self._name_patterns:
            cost.try_names(self._name_patterns, value)
        return not meter.spent and self._validator.is_valid(value) and not meter.spent

    def violations(self, value: Any, *, patient: bool = True) -> tuple[Violation, ...]:
        """Empty if, and only if, the value is valid.

        Unless `patient`, raise TimeoutError where that takes longer than a moment to tell.
        """
        seconds = cost.CPU_SECONDS if patient else cost.QUICK_SECONDS
        if self.is_valid(value, seconds):
            return ()
        if self._metered and meter.spent:
            found: tuple[Violation, ...] = (_TOO_COSTLY,)
        else:
            meter.start(seconds, EXPLAINING_STEPS)
            errors = self._errors(value, seconds)
            # Once the meter is spent, errors may come from the checks that were left out.
            found = (not meter.spent and tuple(map(_violation, errors))) or (_UNEXPLAINED,)
        if meter.spent and not patient:
            raise TimeoutError
        return found

    def _errors(self, value: Any, seconds: float) -> list[jsonschema_rs.ValidationError]:
        if _SORTED.encode(value).count(b",") < LISTED_VALUES:
            return list(islice(self._validator.iter_errors(value), VIOLATIONS))
        meter.start(seconds)
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return [error]
        return []


def _violation(error: jsonschema_rs.ValidationError) -> Violation:
    rule, last = error.kind.name, error.schema_path[-1:]
    if rule == "required" and last and last[0] in _NAMED_BY_PATH:
        rule = str(last[0])
    path = shortened(json_pointer(error.instance_path))
    return Violation(path, _RULES.get(rule, rule), shortened(error.message))


def _never_fetch(uri: str) -> NoReturn:
    raise LookupError("it is not a registered schema")


@cache
def _metaschema(draft: int) -> jsonschema_rs.Validator:
    schema = {"$schema": DRAFTS[draft], "$ref": DRAFTS[draft]}
    return jsonschema_rs.validator_for(schema, offline=True, validate_formats=False)


def fits_draft(schema: Any, draft: int) -> bool:
    """Whether the draft's metaschema accepts it."""
    return _metaschema(draft).is_valid(schema)


def compile_schema(schema_id: str, schemas: Mapping[str, Any]) -> CompiledSchema:
    """Raise RefusedError with `schema_not_found` or `schema_invalid`.

    `schemas` holds the schema and those it refers to, by id. Others in it are passed over.
    """
    if schema_id not in schemas:
        raise RefusedError(
            Code.SCHEMA_NOT_FOUND, f"no schema has the id {quoted(schema_id)}. Register it first."
        )
    try:
        linked = Linked(schema_id, schemas)
    except RecursionError:
        raise invalid(schema_id, "nests too deeply") from None
    cost.refuse_loops(schema_id, linked)
    for place in linked.places.values():
        if place.draft in (6, 7):  # where the validator would assert them
            place.node.pop("contentEncoding", None)
            place.node.pop("contentMediaType", None)
    metering = Metering(linked)
    resources = {ADDRESS + name: document.root for name, document in linked.documents.items()}
    try:
        validator = jsonschema_rs.validator_for(
            linked.documents[schema_id].root,
            base_uri=ADDRESS + schema_id,
            registry=jsonschema_rs.Registry(
                [*resources.items(), (cost.GATES, metering.gates())], retriever=_never_fetch
            ),
            offline=True,
            validate_formats=False,
            mask=_MASK,
            keywords=cost.KEYWORDS if metering.needed else None,
        )
    except jsonschema_rs.ValidationError as error:
        where = json_pointer(error.instance_path)
        raise invalid(schema_id, shortened(f"is not valid at {where}: {error.message}")) from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise invalid(schema_id, shortened(f"is not valid: {error}")) from None
    digest = digest_of(schemas[schema_id])
    return CompiledSchema(digest, frozenset(linked.documents), validator, metering)
