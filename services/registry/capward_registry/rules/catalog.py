"""The rules for schemas.

Compiling is slow, so it happens before a write is queued. `basis` has the digests of the texts
that were compiled, and the write goes through only if none of those has changed since.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Final

import msgspec

from capward.errors import CapwardError, Code, RefusedError
from capward.mesh.api.registry import SchemaBundle
from capward.mesh.base.units import MIB
from capward.mesh.protocol import names
from capward.mesh.protocol.limits import SCHEMA_BYTES
from capward.mesh.protocol.names import quoted
from capward.mesh.protocol.payloads import parse_json
from capward.mesh.schemas import compiler, references
from capward.mesh.schemas.compiler import compile_schema, digest_of, shortened
from capward.mesh.schemas.references import Outline, Reference, invalid
from capward_registry.rules import topics
from capward_registry.rules.state import SCHEMA_INDEX, Edit, Plan, State, StoredSchema

Schemas = Mapping[str, StoredSchema]
Links = dict[str, dict[Reference, list[str]]]

NAMED: Final = 5  # a refusal names at most this many users of a schema


class StaleCheckError(CapwardError):
    """Schemas changed between the check and the write. Check again."""


def _some(items: list[str]) -> str:
    more = f" and {len(items) - NAMED} more" if len(items) > NAMED else ""
    return ", ".join(map(quoted, items[:NAMED])) + more


def found(schema_id: str, text: bytes, created_at: int) -> StoredSchema:
    """A schema as Redis has it. One that cannot be used is refused when it is compiled."""
    digest, outline = hashlib.sha256(text).hexdigest(), Outline()
    with suppress(RefusedError):
        schema = parse_json(text)
        digest = digest_of(schema)
        outline = references.outline_of(schema_id, schema)
    return StoredSchema(text, digest, outline, created_at)


def value_of(schema: StoredSchema) -> Any:
    try:
        return parse_json(schema.text)
    except RefusedError:
        return None


def offered(schema_id: str, schema: Any, created_at: int) -> StoredSchema:
    """Check what can be checked of a schema on its own. Slow."""
    if not names.is_schema_id(schema_id):
        raise RefusedError(
            Code.INVALID_ID, f"{quoted(schema_id)} is not a schema id. Use {names.SCHEMA_ID_RULE}."
        )
    text = msgspec.json.encode(schema)
    if len(text) > SCHEMA_BYTES:
        raise RefusedError(
            Code.SCHEMA_TOO_LARGE,
            f"the schema has {len(text)} bytes; the limit is {SCHEMA_BYTES // MIB} MiB. "
            "Split it into schemas that refer to each other.",
        )
    try:
        parse_json(text, "the schema")
    except RefusedError as error:
        raise RefusedError(Code.SCHEMA_INVALID, error.message) from None
    _check_against_draft(schema_id, schema)
    outline = references.outline_of(schema_id, schema)
    return StoredSchema(text, digest_of(schema), outline, created_at)


def _check_against_draft(schema_id: str, schema: Any) -> None:
    # `jsonschema` explains a fault better, but takes seconds for a large schema and runs out of
    # stack within the depth limit. So it sees only those that the fast validator turns down.
    if compiler.fits_draft(schema, draft := references.draft_of(schema_id, schema)):
        return
    import jsonschema  # slow to import, and seldom needed
    from referencing import Registry

    kind = {
        4: jsonschema.Draft4Validator,
        6: jsonschema.Draft6Validator,
        7: jsonschema.Draft7Validator,
        2019: jsonschema.Draft201909Validator,
        2020: jsonschema.Draft202012Validator,
    }[draft]
    # Without a format checker: it would judge patterns by Python's dialect, not ECMA's.
    try:
        first = next(kind(kind.META_SCHEMA, registry=Registry()).iter_errors(schema), None)
    except RecursionError:
        raise invalid(schema_id, "is not valid, and nests too deeply to say where") from None
    if first is not None:
        error = jsonschema.exceptions.best_match([first])
        where = shortened(compiler.json_pointer(error.absolute_path))
        raise invalid(schema_id, f"is not valid at {where}: {shortened(error.message)}")


def _links(schemas: Schemas) -> Links:
    by_url = references.index_by_url({name: schema.outline.url for name, schema in schemas.items()})
    return {
        name: {ref: sorted(references.targets(name, ref, schemas, by_url)) for ref in refs}
        for name, schema in schemas.items()
        if (refs := schema.outline.references)
    }


def _reach(starts: Iterable[str], edges: Mapping[str, set[str]]) -> set[str]:
    reached, waiting = set[str](), list(starts)
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += edges.get(name, ())
    return reached


def _uses(links: Links) -> dict[str, set[str]]:
    return {name: {to for ids in refs.values() for to in ids} for name, refs in links.items()}


def _users(links: Links) -> dict[str, set[str]]:
    users: dict[str, set[str]] = {}
    for name, used in _uses(links).items():
        for target in used:
            users.setdefault(target, set()).add(name)
    return users


class Checked(msgspec.Struct, frozen=True):
    schemas: dict[str, StoredSchema]
    refused: dict[str, str]  # why, if the check was lenient
    basis: dict[str, str]


def _changed(schemas: Schemas, offered: Schemas) -> dict[str, StoredSchema]:
    return {n: s for n, s in offered.items() if n not in schemas or schemas[n].digest != s.digest}


def _affected(schemas: Schemas, new: Schemas) -> tuple[set[str], Schemas]:
    """The schemas that depend on the new ones, and all that are needed to compile both."""
    if not new:
        return set(), {}
    after = {**schemas, **new}
    links = _links(after)
    for owner, refs in _links(schemas).items():
        for reference, meant in refs.items():
            if owner not in new and len(meant) == 1 and links[owner][reference] != meant:
                raise RefusedError(
                    Code.SCHEMA_IN_USE,
                    f"schema {quoted(owner)} refers to {quoted(meant[0])} as "
                    f"{quoted(reference.written)}, and this would change what that means. "
                    f"Change {quoted(owner)} first, or use another id or $id here.",
                )
    users = _reach(new, _users(links))
    return users - new.keys(), {name: after[name] for name in _reach(users, _uses(links))}


def _digests(schemas: Schemas) -> dict[str, str]:
    return {name: schema.digest for name, schema in schemas.items()}


def check(schemas: Schemas, given: Mapping[str, Any], created_at: int, *, lenient: bool) -> Checked:
    """Compile the schemas and their users. Slow. With `lenient`, failures are left out."""
    fit: dict[str, StoredSchema] = {}
    refused: dict[str, str] = {}

    @contextmanager
    def collecting_refusal(name: str) -> Iterator[None]:
        try:
            yield
        except RefusedError as error:
            if not lenient:
                raise
            refused[name] = error.message
            fit.pop(name, None)

    for name, schema in given.items():
        with collecting_refusal(name):
            stored = schemas.get(name)
            known = stored and stored.digest == digest_of(schema)
            fit[name] = stored if stored and known else offered(name, schema, created_at)
    count = None
    while count != len(fit):  # leaving one out may break another
        count, new = len(fit), _changed(schemas, fit)
        users, needed = _affected(schemas, new)
        values = {name: value_of(schema) for name, schema in needed.items()}
        for name in new:
            with collecting_refusal(name):
                compile_schema(name, values)
    for user in sorted(users):
        try:
            compile_schema(user, values)
        except RefusedError as error:
            if compiles(schemas, user):
                raise RefusedError(
                    Code.SCHEMA_IN_USE,
                    f"this would break {quoted(user)}, which refers to {_some(sorted(new))}: "
                    f"{error.message}. Change that schema first, or use a new id.",
                ) from None
    return Checked(fit, refused, _digests(needed))


def compiles(schemas: Schemas, schema_id: str) -> bool:
    try:
        compile_schema(schema_id, bundle(schemas, schema_id).schemas)
    except RefusedError:
        return False
    return True


def put(state: State, checked: Checked) -> Plan:
    new = _changed(state.schemas, checked.schemas)
    if new and _digests(_affected(state.schemas, new)[1]) != checked.basis:
        raise StaleCheckError
    return Plan([Edit(SCHEMA_INDEX, name, schema) for name, schema in new.items()])


def delete(state: State, *ids: str) -> Plan:
    users_of = _users(_links(state.schemas))
    for schema_id in ids:
        if schema_id not in state.schemas:
            raise RefusedError(Code.NOT_FOUND, f"no schema has the id {quoted(schema_id)}")
        if bound := topics.bound_to(state, schema_id):
            raise RefusedError(
                Code.SCHEMA_IN_USE,
                f"schema {quoted(schema_id)} is bound to {_some(bound)}. Unbind it first.",
            )
        if users := users_of.get(schema_id, set()).difference(ids):
            raise RefusedError(
                Code.SCHEMA_IN_USE,
                f"schema {quoted(schema_id)} is referred to by {_some(sorted(users))}. "
                "Remove those references first.",
            )
    return Plan([Edit(SCHEMA_INDEX, schema_id, None) for schema_id in ids])


def in_order(schemas: Schemas) -> list[str]:
    """The ids, with each schema after those that it refers to."""
    uses = _uses(_links(schemas))
    return sorted(schemas, key=lambda name: (len(_reach([name], uses)), name))


def needs_first(schemas: Schemas, schema_id: str) -> set[str]:
    """The schemas that must be registered before it: those it refers to, except in a cycle."""
    links = _links(schemas)
    return _reach([schema_id], _uses(links)) - _reach([schema_id], _users(links))


def bundle(schemas: Schemas, schema_id: str) -> SchemaBundle:
    if schema_id not in schemas:
        raise RefusedError(
            Code.SCHEMA_NOT_FOUND, f"no schema has the id {quoted(schema_id)}. Register it first."
        )
    needed = {name: schemas[name] for name in _reach([schema_id], _uses(_links(schemas)))}
    values = {name: value_of(schema) for name, schema in needed.items()}
    return SchemaBundle(values, _digests(needed))
