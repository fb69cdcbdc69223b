"""Compiling schemas and explaining violations, without a mesh."""

import json
import socket

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from referencing import Registry

from capward.errors import RefusedError
from capward.mesh.protocol.limits import VIOLATIONS
from capward.mesh.schemas.compiler import compile_schema, fits_draft, json_pointer
from capward.mesh.schemas.references import DRAFTS

COSTLY = r"^(a|aa)+\1$"


def compiled(schema, others=None):
    return compile_schema("app/Main", {"app/Main": schema} | (others or {}))


def broken(schema, value, others=None):
    return sorted((each.path, each.rule) for each in compiled(schema, others).violations(value))


def refusal(schema, others=None):
    with pytest.raises(RefusedError) as caught:
        compiled(schema, others)
    return caught.value.code


@pytest.mark.parametrize(
    ("draft", "schema", "good", "bad", "found"),
    [
        (4, {"maximum": 5, "exclusiveMaximum": True}, 4, 5, ("$", "exclusiveMaximum")),
        (6, {"const": 1, "if": True, "then": False}, 1, 2, ("$", "const")),
        (7, {"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 3, 7, ("$", "multipleOf")),
        (7, {"items": [{"type": "string"}]}, ["a", 1], [1], ("/0", "type")),
        (7, {"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, ("$", "dependencies")),
        (2019, {"dependentRequired": {"a": ["b"]}}, {}, {"a": 1}, ("$", "dependentRequired")),
        (2019, {"unevaluatedProperties": False}, {}, {"a": 1}, ("$", "unevaluatedProperties")),
        (2020, {"prefixItems": [{"type": "string"}]}, ["a", 1], [1], ("/0", "type")),
        (2020, {"properties": {"a": False}}, {}, {"a": 1}, ("/a", "false")),
        (2020, {"pattern": "^(?!no)"}, "yes", "no", ("$", "pattern")),
    ],
)
def test_each_draft_is_judged_by_its_own_rules(draft, schema, good, bad, found):
    schema = {"$schema": DRAFTS[draft]} | schema
    assert broken(schema, good) == []
    assert broken(schema, bad) == [found]


@pytest.mark.parametrize("draft", DRAFTS)
def test_formats_and_content_keywords_only_annotate(draft):
    schema = {"$schema": DRAFTS[draft], "format": "email", "contentEncoding": "base64"}
    assert broken(schema, "!") == []


def test_violations_name_pointer_and_rule_and_never_the_value():
    schema = {"required": ["id"], "properties": {"a/b~": {"items": {"maxLength": 2}}}}
    value = {"a/b~": ["ok", "hunter2"]}
    assert broken(schema, value) == [("$", "required"), ("/a~1b~0/1", "maxLength")]
    assert "hunter2" not in repr(compiled(schema).violations(value))


def test_violations_are_capped():
    assert len(broken({"items": {"type": "string"}}, [0] * 100)) == VIOLATIONS


@pytest.mark.parametrize(
    "reference", ["lib/Name", "/lib/Name", "Name", "../lib/Name#", "urn:test:name"]
)
def test_reference_finds_a_registered_schema_by_id_sibling_or_url(reference):
    others = {"lib/Name": {"$id": "urn:test:name", "type": "string"}}
    others["app/Name"] = {"type": "string"}
    schema = {"properties": {"name": {"$ref": reference}}}
    assert broken(schema, {"name": "a"}, others) == []
    assert broken(schema, {"name": 1}, others) == [("/name", "type")]


def test_referenced_schema_keeps_its_own_draft():
    old = {"$schema": DRAFTS[4], "definitions": {"n": {"maximum": 5, "exclusiveMaximum": True}}}
    schema = {"$ref": "lib/Old#/definitions/n"}
    assert broken(schema, 5, {"lib/Old": old}) == [("$", "exclusiveMaximum")]


@pytest.mark.parametrize("draft", DRAFTS)
def test_recursive_schema_checks_every_level(draft):
    tree = {"$schema": DRAFTS[draft], "type": "array", "items": {"$ref": "#"}}
    assert broken(tree, [[], [[]]]) == []
    assert broken(tree, [[], [[1]]]) == [("/1/0/0", "type")]


@pytest.mark.parametrize("draft", DRAFTS)
def test_references_are_never_fetched_from_network_or_disk(draft, tmp_path):
    file = tmp_path / "schema.json"
    file.write_text(json.dumps({"type": "string"}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(0)
        base = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        own = {"$schema": DRAFTS[draft]}
        for target in (base + "schema.json", file.as_uri(), str(file)):
            assert refusal(own | {"$ref": target}) == "schema_not_found"
            assert refusal({"$schema": target}) == "schema_invalid"
        relative = {"id" if draft == 4 else "$id": base, "items": {"$ref": "schema.json"}}
        assert refusal(own | relative) == "schema_not_found"
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "schema",
    [
        [],
        {"type": "text"},
        {"pattern": "("},
        {"$ref": "#/$defs/absent"},
        {"$ref": "#"},
        {"$schema": "http://json-schema.org/draft-03/schema#"},
        {"$ref": "urn:test:twice"},
    ],
)
def test_unusable_schema_is_refused(schema):
    twins = {name: {"$id": "urn:test:twice"} for name in ("one", "two")}
    assert refusal(schema, twins) == "schema_invalid"


@pytest.mark.parametrize("draft", [7, 2020])
def test_recursion_that_multiplies_still_ends_in_a_verdict(draft):
    schema = {"$schema": DRAFTS[draft], "type": "array", "anyOf": [{"items": {"$ref": "#"}}] * 3}
    assert broken(schema, json.loads("[" * 60 + "]" * 60)) == []
    assert broken(schema, json.loads("[" * 60 + "1" + "]" * 60))


@pytest.mark.parametrize("schema", [{"pattern": COSTLY}, {"not": {"pattern": COSTLY}}])
def test_match_that_is_given_up_on_is_a_violation(schema):
    assert broken(schema, "a" * 200 + "!") == [("$", "cost")]


NAMES = st.sampled_from(["a", "b", "c/d"])
SCALARS = st.none() | st.booleans() | st.integers(-2, 6) | st.sampled_from(["", "a", "ab", 2.5])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner), max_leaves=6
)
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
COUNTS = ["minimum", "maximum", "minLength", "maxItems", "minProperties"]


def keyword(names, values):
    return st.builds(lambda name, value: {name: value}, st.sampled_from(names), values)


def combined(inner):
    part = inner | st.just({"$ref": "#"})
    one = (
        keyword(["allOf", "anyOf", "oneOf"], st.lists(inner, min_size=1, max_size=2))
        | keyword(["not", "if", "then", "else"], inner)
        | keyword(["items", "additionalProperties", "contains"], part)
        | keyword(["properties"], st.dictionaries(NAMES, part))
    )
    return st.builds(lambda first, second: first | second, one, one | inner)


SCHEMAS = st.recursive(
    keyword(["type"], st.sampled_from(TYPES))
    | keyword(COUNTS, st.integers(0, 3))
    | keyword(["required", "enum"], st.lists(NAMES, min_size=1, unique=True))
    | keyword(["const"], SCALARS)
    | keyword(["uniqueItems"], st.booleans())
    | keyword(["pattern"], st.sampled_from(["^a", "b$", "^(?!ab)"])),
    combined,
    max_leaves=5,
)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
@given(st.sampled_from(list(DRAFTS)), SCHEMAS, st.lists(VALUES, min_size=3, max_size=3))
def test_verdicts_agree_with_the_jsonschema_library(draft, schema, values):
    schema = {"$schema": DRAFTS[draft]} | schema
    oracle = jsonschema.validators.validator_for(schema)(schema, registry=Registry())
    ours = compiled(schema)
    for value in values:
        expected = {json_pointer(error.absolute_path) for error in oracle.iter_errors(value)}
        assert ours.is_valid(value) == (not expected)
        assert {each.path for each in ours.violations(value)} == expected


@pytest.mark.parametrize("draft", DRAFTS)
def test_metaschema_verdicts_agree_with_the_jsonschema_library(draft):
    kind = jsonschema.validators.validator_for({"$schema": DRAFTS[draft]})
    oracle = kind(kind.META_SCHEMA, registry=Registry())
    for name in [*COUNTS, "type", "items", "required", "enum", "allOf", "exclusiveMinimum", "if"]:
        for value in (None, True, -1, 1.5, "string", [], ["a", "a"], [{}], {}, {"type": 1}):
            schema = {"properties": {"a": {name: value}}}
            assert fits_draft(schema, draft) == oracle.is_valid(schema), schema
