import json
import os
import random
import re

import pytest

from capward_cli.main import run
from capward_cli.nodes import changes, compiler, sources
from capward_cli.nodes.sources import CompileError
from capward_host.declaration import parse
from tests.host.machine import file, folder, service


@pytest.fixture
def write(tmp_path):
    """A module is YAML text, or a mapping."""

    def write(modules, assigned, values=None, shared=None):
        (tmp_path / "modules").mkdir(exist_ok=True)
        for name, module in modules.items():
            text = module if isinstance(module, str) else json.dumps({"version": 1} | module)
            (tmp_path / f"modules/{name}.yaml").write_text(text)
        nodes = {"n1": {"modules": list(assigned), "values": values}}
        (tmp_path / "fleet.yaml").write_text(
            json.dumps({"version": 1, "values": shared, "nodes": nodes})
        )
        return tmp_path / "fleet.yaml"

    return write


def compiled(fleet):
    return compiler.compile_node(sources.read(fleet), "n1", 1)


def faults_of(fleet):
    with pytest.raises(CompileError) as caught:
        compiled(fleet)
    return [fault.replace(f"{fleet.parent}/", "") for fault in caught.value.faults]


@pytest.mark.parametrize("seed", range(15))
def test_the_order_follows_the_graph_and_not_the_listing(write, seed):
    rng = random.Random(seed)
    names = rng.sample("abcdefgh", 8)
    needs = {
        name: rng.sample(names[:at], min(at, rng.randrange(3))) for at, name in enumerate(names)
    }
    outputs = set()
    for _ in range(2):
        modules = {
            name: {
                "requires": [f"has-{each}" for each in rng.sample(needs[name], len(needs[name]))],
                "provides": [f"has-{name}"],
                "resources": [dict(rng.sample(list(file(name, f"/{name}").items()), 4))],
            }
            for name in names
        }
        outputs.add(compiled(write(modules, rng.sample(names[-3:], 3))))
    (data,) = outputs
    order = [each.id for each in parse(data).resources]
    assert set(order) == {*names[-3:], *(each for name in order for each in needs[name])}
    assert all(order.index(each) < order.index(name) for name in order for each in needs[name])


@pytest.mark.parametrize(
    ("modules", "fault"),
    [
        (
            {"a": {"requires": ["b"]}, "b": {"requires": ["c"]}, "c": {"requires": ["a"]}},
            "cycle: a requires b requires c requires a",
        ),
        ({"a": {"requires": ["db"]}}, "a requires db, which no module provides"),
        (
            {"a": {"requires": ["db"]}, "x": {"provides": ["db"]}, "y": {"provides": ["db"]}},
            "a requires db. Give the node x or y.",
        ),
        (
            {"a": {"requires": ["b"], "excludes": ["db"]}, "b": {"provides": ["db"]}},
            "conflict: a excludes db, which b provides",
        ),
        (
            {
                "a": {"requires": ["b"], "resources": [file("f", "/f")]},
                "b": {"resources": [file("g", "/f")]},
            },
            "conflict: b and a both declare the path '/f'",
        ),
        (
            {"a": {"resources": [file("f", "/d/f"), folder("d", "/d")]}},
            "f (in a) needs d (in a), which does not come before it. Swap them.",
        ),
        (
            {"a": {"resources": [file("d", "/d"), file("f", "/d/f")]}},
            "conflict: f (in a) lies under the file d (in a)",
        ),
        (
            {"a": {"resources": [service("s", restart_on=["f"])]}},
            "modules/a.yaml: unknown_id: s: 'restart_on' names 'f', which is not declared",
        ),
        ({"a": {"values": {"v": None}}}, "a needs the value v. Set it for the node or the fleet."),
        (
            {"a": {"resources": [file("f", "/f", "{{ v }}")]}},
            "modules/a.yaml: v is not among the module's values",
        ),
        (
            {"a": {"resources": [{"id": "f", "type": "file", "source": "../fleet.yaml"}]}},
            "modules/a.yaml: source '../fleet.yaml': is outside the modules folder",
        ),
        (
            {"a": {"require": []}},
            "modules/a.yaml: 'require' is not one of version, requires, provides, excludes, values,"
            " resources",
        ),
        ({"a": {"version": 2}}, "modules/a.yaml: this must be a mapping with `version: 1`"),
        ({"b": {}}, "there is no modules/a.yaml"),
    ],
)
def test_each_fault_is_named(write, modules, fault):
    assert faults_of(write(modules, "a")) == [fault]


def test_values_stay_as_written_and_the_nearest_wins(write, tmp_path):
    module = """
    version: 1
    values: {a: 1.10, b: own, c: own, up: true}
    resources:
      - {id: 7, type: file, path: /f, mode: 0600, content: '{{a}} {{ b }} {{ c }} {{ node }} $X'}
      - {id: t, type: file, path: /t, content: '{{ "{{" }} a }} {{ .Other }}'}
      - {id: raw, type: file, path: /raw, source: raw.bin}
      - {id: s, type: service, unit: s.path, state: running, enabled: '{{ up }}', restart_on: [7]}
    """
    fleet = write({"a": module}, "a", {"c": '"{{ a }}', "up": False}, {"b": "fleet", "c": "fleet"})
    (tmp_path / "modules/raw.bin").write_bytes(b"\xff{{ a }}\r\n")
    first, second, raw, unit = parse(compiled(fleet)).resources
    assert (first.mode, first.content) == (0o600, b'1.10 fleet "{{ a }} n1 $X')
    assert (second.content, raw.content) == (b"{{ a }} {{ .Other }}", b"\xff{{ a }}\r\n")
    assert (unit.enabled, unit.restart_on) == (False, ("7",))


def test_a_source_that_is_a_pipe_is_a_fault(write, tmp_path):
    fleet = write({"a": {"resources": [{"id": "f", "type": "file", "source": "pipe"}]}}, "a")
    os.mkfifo(tmp_path / "modules/pipe")
    assert faults_of(fleet) == ["modules/a.yaml: source 'pipe': is not a regular file"]


@pytest.mark.parametrize("stored", ["9" * 5000, "[" * 9999 + "]" * 9999], ids=["long", "deep"])
def test_a_stored_declaration_that_cannot_be_read_can_be_replaced(write, stored):
    wanted = compiled(write({"a": {"resources": [file("f", "/f")]}}, "a"))
    found = changes.between(b'{"resources": %s}' % stored.encode(), wanted)
    assert [(each["action"], each["id"]) for each in found] == [("add", "f")]


def test_a_value_that_nothing_takes_is_a_fault(write):
    assert faults_of(write({"a": {}}, "a", {"pol": "x"})) == [
        "n1 sets pol, which none of its modules takes"
    ]


def test_values_cannot_expand_past_the_hosts_limit(write):
    module = {"values": {"v": "x" * 20_000}, "resources": [file("f", "/f", "{{v}}" * 1000)]}
    assert faults_of(write({"a": module}, "a")) == ["the declaration would be over 16 MiB"]


def test_the_command_prints_the_declaration_or_every_fault(write, capsys):
    fleet = str(write({"a": {"resources": [file("f", "/f")]}}, "a"))
    assert run(["node", "compile", "n1", "-f", fleet, "--serial", "4"]) == 0
    assert parse(capsys.readouterr().out.encode(), "n1").serial == 4
    assert run(["node", "compile", "n2", "-f", fleet]) == 2
    assert re.search("no node 'n2'.*n1", capsys.readouterr().err)
    write({"a": {"requires": ["x", "y"]}}, "a")
    assert run(["node", "compile", "n1", "-f", fleet, "--json"]) == 2
    assert len(json.loads(capsys.readouterr().out)["faults"]) == 2
