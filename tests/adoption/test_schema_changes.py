"""Replacing a schema that is in use."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capward_registry.rules.compatibility import incompatibilities


async def test_a_replacement_is_tried_on_recent_payloads_and_earlier_versions_stay(
    scene, cli, tmp_path
):
    file = tmp_path / "schema.json"
    part = scene.put_schema({"type": "object"})
    scene.put_topic(input_schema_id=scene.put_schema({"$ref": f"/{part}"}))
    old = cli("schema", "show", part, "--json")
    await scene.stored({"n": 1})
    scene.post("/jobs", {"topic": scene.topic, "prompt": "p", "context": {"n": 2}})
    odd = await scene.stored({"n": "three"})

    file.write_text(json.dumps({"type": "object", "required": ["n"]}))
    printed = cli("schema", "add", part, file)
    assert "at /required (required_added)" in printed
    assert "0 of 3 recent inputs fail" in printed
    file.write_text(json.dumps({"required": ["n"], "properties": {"n": {"type": "integer"}}}))
    refused = cli("schema", "add", part, file, "--json", code=1)
    assert [failure["job_id"] for failure in refused["trials"][0]["failures"]] == [odd]
    assert len(cli("schema", "history", part, "--json")["items"]) == 2
    cli("schema", "add", part, file, "--force")
    assert len(cli("schema", "history", part, "--json")["items"]) == 3
    assert cli("schema", "show", part, "--digest", old["digest"][:8], "--json") == old


def field(**schema):
    return {"properties": {"a": schema}}


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        (
            field(type=["string", "null"]),
            field(type="string"),
            ("type_narrowed", "/properties/a/type"),
        ),
        (field(type="integer"), field(type="number"), None),
        (field(enum=[1, 2]), field(enum=[2, 3]), ("enum_narrowed", "/properties/a/enum")),
        (field(maxLength=9), field(maxLength=5), ("bound_tightened", "/properties/a/maxLength")),
        (field(minimum=5), field(minimum=1, title="A"), None),
        ({}, {"additionalProperties": False}, ("properties_closed", "/additionalProperties")),
        ({}, field(type="string"), ("property_constrained", "/properties/a")),
        ({"additionalProperties": False}, field(type="string"), None),
        (
            {"items": {"pattern": "a"}},
            {"items": {"pattern": "b"}},
            ("pattern_changed", "/items/pattern"),
        ),
        ({"anyOf": [{}]}, {"anyOf": [False]}, ("changed", "/anyOf")),
    ],
)
def test_a_change_has_a_kind_and_a_location(old, new, found):
    assert [each[:2] for each in incompatibilities(old, new)] == ([found] if found else [])


SMALL, NAMES = st.integers(0, 2), st.sampled_from("ab")
VALUES = st.recursive(
    SMALL | NAMES | st.none() | st.just(0.5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner),
    max_leaves=3,
)
TYPES = st.sampled_from(["object", "array", "string", "integer", "number"])
PLAIN = {"type": TYPES, "minimum": SMALL, "maxItems": SMALL, "const": SMALL}
PLAIN |= {"required": st.lists(NAMES, unique=True), "enum": st.lists(SMALL, min_size=1)}
LEAVES = st.booleans() | st.one_of(st.fixed_dictionaries({k: v}) for k, v in PLAIN.items())
SCHEMAS = st.fixed_dictionaries(
    {},
    optional={"properties": st.dictionaries(NAMES, LEAVES), "type": TYPES}
    | dict.fromkeys(("items", "additionalProperties", "not"), LEAVES),
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(SCHEMAS | LEAVES, SCHEMAS | LEAVES, st.lists(VALUES, min_size=6, max_size=6))
@pytest.mark.heavy
def test_no_reported_change_means_that_nothing_valid_is_refused(old, new, values):
    assert incompatibilities(new, new) == []
    before, after = (jsonschema.Draft202012Validator(each) for each in (old, new))
    if any(before.is_valid(value) and not after.is_valid(value) for value in values):
        assert incompatibilities(old, new)
