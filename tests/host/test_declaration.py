import copy
import json
from importlib.resources import files

import jsonschema
import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capward_host.declaration import MAX_BYTES, MAX_RESOURCES, parse
from capward_host.faults import RefusedError
from tests.host.machine import declare, file, folder, service

SCHEMA = json.loads(files("capward_host").joinpath("declaration.schema.json").read_text())
VALIDATOR = jsonschema_rs.validator_for(SCHEMA)  # Python's own `$` would let a newline through
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)

SOUND = json.loads(
    declare(
        folder("d", "/d", mode="0755", owner="root", group=0),
        file("f", "/d/f"),
        {"id": "b", "type": "file", "path": "/b", "content_base64": "AA=="},
        service("s", enabled=True, restart_on=["f"]),
    )
)
KEYS = sorted({key for each in (SOUND, *SOUND["resources"]) for key in each} | {"command"})
EDGES = [
    *(None, True, False, 0, 1, 1.0, 1.5, -1, 2, 644, 2**32 - 2, 2**32 - 1, 2**53 - 1, 2**53),
    *([], {}, ["d"], ["d", 1], [[]], [{}], "", "file", "directory", "service", "stopped"),
    *("644", "0648", "00644", "0644\n", "٦٤٤", "123456789", "1234567890", "a" * 64, "a" * 65),
    *("a" * 128, "a" * 129, "-a", "a b", "a\n", "A===", "AAA", "AA=A", "====", "AAAA\n", "AAA="),
    *("/", "//a", "/a/", "/.", "/..", "/...", "/a/../b", "/.a", "/a\0", "/a\n", "/é", "/a\x7f"),
    *("/a" * 512, "/a" * 512 + "b", "a.timer", "a@b\\x2d.service", "-a.service", "a.target"),
    *("a" * 241 + ".path", "a" * 242 + ".path", "a*.service"),
]


def faults_of(data, identity=None):
    try:
        parse(data, identity)
    except RefusedError as error:
        return [(fault.code, fault.id) for fault in error.faults]
    return []


def agree(document):
    codes = {code for code, _ in faults_of(json.dumps(document).encode())}
    assert VALIDATOR.is_valid(document) == (codes <= {"duplicate", "unknown_id"}), document


def changed(at, key, *value, document=SOUND):
    document = copy.deepcopy(document)
    target = document if at < 0 else document["resources"][at]
    target.update({key: value[0]}) if value else target.pop(key, None)
    return document


def test_the_schema_agrees_with_the_host_on_every_edge_of_every_field():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    assert VALIDATOR.is_valid(SOUND)
    for at in range(-1, 4):
        for key in KEYS:
            agree(changed(at, key))
            for value in EDGES:
                agree(changed(at, key, value))


@seeded
@given(
    st.sampled_from([(0, "path"), (0, "mode"), (0, "owner"), (1, "id"), (2, "content_base64")]),
    st.lists(st.sampled_from([*"/./.A07=-é\n", "AA", "..", "/a"]), max_size=6).map("".join),
    st.lists(
        st.tuples(st.integers(0, 3), st.sampled_from(KEYS), st.sampled_from(EDGES)), max_size=1
    ),
)
def test_the_schema_agrees_with_the_host_on_generated_text(field, text, more):
    document = changed(*field, text)
    for change in more:
        document = changed(*change, document=document)
    agree(document)


@seeded
@given(st.integers(0, 400), st.integers(0, 3), st.binary(max_size=4))
def test_altered_bytes_are_parsed_or_refused(at, cut, put):
    data = json.dumps(SOUND).encode()
    data = data[:at] + put + data[at + cut :]
    assert faults_of(data) or VALIDATOR.is_valid(json.loads(data))


def test_every_fault_is_listed_with_its_resource():
    data = declare(
        file("a", "/a", mode=644, command="x"),
        {"id": "b", "type": "exec"},
        file("a", "/c"),
        folder("d", "/a"),
        folder("e", "/e/../../x"),
        service("s", restart_on=["nothing"]),
        service("t", unit="s.service"),
        file("twice", "/t", "ONCE"),
        file("odd", "/" + "é" * 128, "\ud800"),
        7,
        extra=1,
    ).replace(b'"ONCE"', b'"1", "content": "2"')
    assert faults_of(data, "node-2") == [
        ("unknown_field", None),
        ("wrong_host", None),
        ("bad_value", "a"),
        ("unknown_field", "a"),
        ("unknown_type", "b"),
        ("duplicate", "a"),
        ("duplicate", "d"),
        ("bad_path", "e"),
        ("unknown_id", "s"),
        ("duplicate", "t"),
        ("duplicate", "twice"),
        ("bad_value", "odd"),
        ("bad_path", "odd"),
        ("bad_value", None),
    ]


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", "not_json"),
        (b"\xff{}", "not_json"),
        (b"[" * 100_000, "not_json"),
        (b"9" * 10_000, "not_json"),
        (b"[]", "bad_value"),
        (declare(version=2, new=1), "unknown_version"),
        (declare(version=True), "unknown_version"),
        (declare(serial=float("nan")), "bad_value"),
    ],
    ids=range(8),
)
def test_what_is_no_declaration_gets_one_fault(data, code):
    assert faults_of(data) == [(code, None)]


def test_the_limits_are_exact():
    many = [folder(f"d{n}", f"/{n}") for n in range(MAX_RESOURCES + 1)]
    assert faults_of(declare(*many[1:])) == faults_of(declare().ljust(MAX_BYTES)) == []
    for large in (declare(*many), declare().ljust(MAX_BYTES + 1)):
        assert faults_of(large) == [("too_large", None)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_reads_the_same_from_any_editor(encoding):
    text = json.dumps(changed(1, "content", "é\n"), indent=1, ensure_ascii=False)
    saved = (text + "\n \n").replace("\n", "\r\n").encode(encoding)
    assert parse(saved).resources == parse(text.encode()).resources
