"""Where a schema's references lead, decided here and never by fetching anything.

Linking copies each schema that is reached, gives every resource in it an address of our
own, and points each reference at such an address. The validator then has nothing to look
up, and two schemas that declare the same `$id` cannot be confused.
"""

import posixpath
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Final
from urllib.parse import unquote, urljoin

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.protocol.names import quoted

Node = dict[str, Any]

DRAFTS: Final = {
    4: "http://json-schema.org/draft-04/schema#",
    6: "http://json-schema.org/draft-06/schema#",
    7: "http://json-schema.org/draft-07/schema#",
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}
DEFAULT_DRAFT: Final = 2020
ADDRESS: Final = "capward://schemas/"

_REFERENCES: Final = {2019: ("$ref", "$recursiveRef"), 2020: ("$ref", "$dynamicRef")}
_SAME_VALUE: Final = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependencies", "dependentSchemas"}
)
_PARTS: Final = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "properties"}
    | {"patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"}
)
_UNAPPLIED: Final = frozenset({"$defs", "definitions", "contentSchema"})
_MAPS: Final = frozenset(
    {"properties", "patternProperties", "dependencies", "dependentSchemas", "$defs", "definitions"}
)


class Reference(msgspec.Struct, frozen=True):
    """A reference to another document, without its fragment."""

    written: str
    url: str  # resolved against the `$id`s around it


class Outline(msgspec.Struct, frozen=True):
    """A schema's `$id`, and its references to other schemas."""

    url: str = ""
    references: frozenset[Reference] = frozenset()


class Edge(msgspec.Struct, frozen=True):
    target: Node
    same_value: bool  # applied to the value itself rather than to a part of it


class Subschema(msgspec.Struct, eq=False):
    """One subschema, with the draft and base URL that apply to it."""

    node: Node
    document: "Document"
    draft: int
    base: str
    edges: list[Edge] = []

    def references(self) -> list[str]:
        keywords = _REFERENCES.get(self.draft, ("$ref",))
        return [keyword for keyword in keywords if isinstance(self.node.get(keyword), str)]


def invalid(schema_id: str, why: str) -> RefusedError:
    return RefusedError(Code.SCHEMA_INVALID, f"schema {quoted(schema_id)} {why}")


def _known_draft(url: Any) -> int | None:
    bare = url.partition("://")[2].removesuffix("#") if isinstance(url, str) else None
    return next((n for n, at in DRAFTS.items() if at.partition("://")[2].rstrip("#") == bare), None)


def draft_of(schema_id: str, schema: Any, default: int = DEFAULT_DRAFT) -> int:
    if not isinstance(schema, dict | bool):
        raise invalid(schema_id, "is neither a JSON object nor true or false")
    if isinstance(schema, bool) or "$schema" not in schema:
        return default
    if draft := _known_draft(schema["$schema"]):
        return draft
    raise invalid(
        schema_id,
        f"has the unknown $schema {quoted(str(schema['$schema']))}. "
        f"Name one of drafts 4, 6, 7, 2019-09 and 2020-12, such as {DRAFTS[DEFAULT_DRAFT]}.",
    )


def url_of(schema: Any) -> str:
    """The `$id` that other schemas may refer to it by, or ""."""
    if not isinstance(schema, dict):
        return ""
    url = schema.get("id" if _known_draft(schema.get("$schema")) == 4 else "$id")
    return url.partition("#")[0] if isinstance(url, str) else ""


def _join(base: str, written: str) -> str:
    try:
        return urljoin(base, written)
    except ValueError:
        return written


def _children(node: Node) -> Iterator[tuple[str, Node]]:
    for keyword, value in node.items():
        if keyword in _SAME_VALUE or keyword in _PARTS or keyword in _UNAPPLIED:
            if keyword in _MAPS and isinstance(value, dict):
                value = list(value.values())
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, dict):
                    yield keyword, child


class Document:
    """A private copy of one registered schema, with its resources and anchors found."""

    def __init__(self, schema_id: str, schema: Any) -> None:
        draft = draft_of(schema_id, schema)
        self.id = schema_id
        self.url = url_of(schema)
        self.root = msgspec.json.decode(msgspec.json.encode(schema))
        self.places: dict[int, Subschema] = {}
        self.resources: dict[str, Any] = {self.url: self.root}
        self.addresses = {self.url: ADDRESS + schema_id}
        self.anchors: dict[tuple[str, str], Node] = {}
        self.outward: set[Reference] = set()
        self._unread: list[Subschema] = []
        if isinstance(self.root, dict):
            self.root["$schema"] = DRAFTS[draft]
            self._enter(self.root, draft, self.url)
        self._read()

    def _enter(self, node: Node, draft: int, base: str) -> None:
        if id(node) in self.places:
            return
        if "$schema" in node:
            draft = draft_of(self.id, node)
            node["$schema"] = DRAFTS[draft]
        keyword = "id" if draft == 4 else "$id"
        alone = draft < 2019 and "$ref" in node  # these drafts ignore what stands beside a $ref
        if isinstance(declared := node.get(keyword), str):
            written, _, anchor = declared.partition("#")
            if written and node is not self.root and not alone:
                base = _join(base, written)
                self.resources.setdefault(base, node)
                address = f"{ADDRESS}{self.id}/~{len(self.addresses)}"
                self.addresses.setdefault(base, address)
            del node[keyword]
            if self.resources[base] is node:
                node[keyword] = self.addresses[base]
            elif anchor:
                node[keyword] = f"#{anchor}"
            if anchor:
                self.anchors[base, anchor] = node
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(node.get(keyword), str):
                self.anchors[base, node[keyword]] = node
        place = self.places[id(node)] = Subschema(node, self, draft, base)
        self._unread.append(place)
        for keyword, child in _children(node):
            self._enter(child, draft, base)
            if keyword not in _UNAPPLIED and not alone:
                place.edges.append(Edge(child, keyword in _SAME_VALUE))

    def _read(self) -> None:
        """Follow local references, since they may lead below keywords that we do not know."""
        while self._unread:
            place = self._unread.pop()
            for keyword in place.references():
                written, _, fragment = place.node[keyword].partition("#")
                url = _join(place.base, written) if written else place.base
                if url in self.resources:
                    self._find(url, fragment)
                elif not _known_draft(url):
                    self.outward.add(Reference(written, url))

    def _find(self, base: str, fragment: str) -> Any:
        if fragment and not fragment.startswith("/"):
            return self.anchors.get((base, fragment))
        value = self.resources[base]
        around = self.places.get(id(value))
        for step in unquote(fragment).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(step) if isinstance(value, dict) else None
            around = self.places.get(id(value), around)
        if isinstance(value, dict) and around:
            self._enter(value, around.draft, around.base)
        return value

    def find(self, base: str, fragment: str) -> Any:
        """What a fragment names in one of this document's resources, or None."""
        found = self._find(base, fragment)
        self._read()
        return found


def outline_of(schema_id: str, schema: Any) -> Outline:
    document = Document(schema_id, schema)
    return Outline(document.url, frozenset(document.outward))


def targets(
    owner: str, reference: Reference, ids: Collection[str], by_url: Mapping[str, list[str]]
) -> list[str]:
    """The schemas that a reference may mean: by `$id`, else as a sibling, else by full id."""
    if found := by_url.get(reference.url):
        return found
    written = unquote(reference.written)
    sibling = posixpath.normpath(posixpath.join(posixpath.dirname(owner), written))
    return next(([name] for name in (sibling, written.removeprefix("/")) if name in ids), [])


def index_by_url(urls: Mapping[str, str]) -> dict[str, list[str]]:
    by_url: dict[str, list[str]] = {}
    for schema_id, url in urls.items():
        if url:
            by_url.setdefault(url, []).append(schema_id)
    return by_url


class Linked:
    """A schema and all that it reaches, with every reference rewritten and made an edge."""

    def __init__(self, schema_id: str, schemas: Mapping[str, Any]) -> None:
        self._schemas = schemas
        self._by_url = index_by_url({name: url_of(schema) for name, schema in schemas.items()})
        self.documents = {schema_id: Document(schema_id, schemas[schema_id])}
        self.places: dict[int, Subschema] = {}
        while fresh := {
            key: place
            for document in self.documents.values()
            for key, place in document.places.items()
            if key not in self.places
        }:
            self.places |= fresh
            for place in fresh.values():
                for keyword in place.references():
                    self._link(place, keyword)

    def _link(self, place: Subschema, keyword: str) -> None:
        document, text = place.document, place.node[keyword]
        written, _, fragment = text.partition("#")
        base = _join(place.base, written) if written else place.base
        if base not in document.resources:
            if draft := _known_draft(base):
                place.node[keyword] = f"{DRAFTS[draft].rstrip('#')}#{fragment}"
                return
            document = self._open(document.id, Reference(written, base))
            base = document.url
        target = document.find(base, fragment)
        if not isinstance(target, dict | bool):
            raise invalid(place.document.id, f"refers to {quoted(text)}, where there is no schema")
        if written:
            place.node[keyword] = f"{document.addresses[base]}#{fragment}"
        if isinstance(target, dict):
            place.edges.append(Edge(target, same_value=True))

    def _open(self, owner: str, reference: Reference) -> Document:
        found = targets(owner, reference, self._schemas, self._by_url)
        if not found:
            raise RefusedError(
                Code.SCHEMA_NOT_FOUND,
                f"schema {quoted(owner)} refers to {quoted(reference.written)}, which is not "
                "registered. Register it first: references are never fetched.",
            )
        if len(found) > 1:
            first, second = map(quoted, sorted(found)[:2])
            raise invalid(
                owner,
                f"refers to {quoted(reference.url)}, which is the $id of both {first} and "
                f"{second}. Refer to one by its registry id, or give it another $id.",
            )
        if found[0] not in self.documents:
            self.documents[found[0]] = Document(found[0], self._schemas[found[0]])
        return self.documents[found[0]]
