"""The evaluator's decisions, and the offline check. No servers."""

import json
import subprocess

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capward.errors import RefusedError
from capward.mesh.base.times import parse_rfc3339
from capward.mesh.edge.placement import Candidate, NodeEvidence
from capward.mesh.policy.records import Placement, Policy
from capward_cli import collectors
from capward_evaluator.decisions import Observation, decide
from capward_evaluator.rules import compiled
from tests.support.mesh import CAPWARD

THEN = "2026-03-01T12:00:00Z"
POLICY = {
    "name": "eu",
    "accepted_sources": ["inventory", "mock"],
    "max_age_seconds": 60,
    "node": ["node.region == 'eu'"],
    "device": ["device.cc_mode == 'on'"],
}
EVIDENCE = {
    "node": "n1",
    "node_uid": "u1",
    "incarnation": "b1",
    "source": "inventory",
    "observed_at": THEN,
    "complete": True,
    "facts": {"region": "eu"},
    "devices": [{"id": "a", "cc_mode": "on"}, {"id": "b", "cc_mode": "on"}],
}


def judged(policy=(), asked=(), age=1, profile="production", **evidence):
    rules = compiled(msgspec.convert(POLICY | dict(policy), Policy))
    seen = Observation(msgspec.convert(EVIDENCE | evidence, NodeEvidence))
    now = parse_rfc3339(THEN) + int(1000 * age)
    return decide(rules, seen, Candidate("n1", *asked), Placement("enforce", profile), now)


def outcome(decision):
    return decision.verdict, *(reason.code for reason in decision.reasons)


def test_an_allow_says_what_it_rests_on_and_for_how_long():
    decision = judged(asked=("u1", "b1"))
    assert outcome(decision) == ("allow",)
    assert decision.valid_until == "2026-03-01T12:01:00.000Z"
    assert decision.policy_digest != judged({"max_age_seconds": 61}).policy_digest
    assert decision.evidence_digest != judged(facts={"region": "eu", "more": 1}).evidence_digest
    assert len(decision.policy_digest) == len(decision.evidence_digest) == 64


@pytest.mark.parametrize(
    ("change", "verdict", "code"),
    [
        ({"facts": {"region": "us"}}, "deny", "RULE_FAILED"),
        ({"devices": [*EVIDENCE["devices"], {"id": "c", "cc_mode": "off"}]}, "deny", "RULE_FAILED"),
        ({"facts": {}}, "indeterminate", "RULE_ERROR"),
        ({"devices": [{"id": "a"}]}, "indeterminate", "RULE_ERROR"),
        ({"policy": {"node": ["node.region"]}}, "indeterminate", "RULE_ERROR"),
        ({"policy": {"node": ["node.region > 3"]}}, "indeterminate", "RULE_ERROR"),
        ({"policy": {"node": ["node.n"]}, "facts": {"n": 1}}, "indeterminate", "RULE_ERROR"),
        ({"devices": []}, "indeterminate", "EVIDENCE_INCOMPLETE"),
        ({"devices": [{"cc_mode": "on"}]}, "indeterminate", "EVIDENCE_INCOMPLETE"),
        ({"complete": False}, "indeterminate", "EVIDENCE_INCOMPLETE"),
        ({"incarnation": ""}, "indeterminate", "EVIDENCE_INCOMPLETE"),
        ({"observed_at": "2026-03-01T12:00:00"}, "indeterminate", "EVIDENCE_INCOMPLETE"),
        ({"node": "n2"}, "indeterminate", "EVIDENCE_MISSING"),
        ({"age": 60}, "indeterminate", "EVIDENCE_STALE"),
        ({"age": -0.001}, "indeterminate", "EVIDENCE_STALE"),
        ({"source": "other"}, "deny", "SOURCE_NOT_ACCEPTED"),
        ({"source": "mock"}, "deny", "SOURCE_NOT_ACCEPTED"),
        ({"asked": ("u2",)}, "deny", "NODE_UID_CHANGED"),
        ({"asked": ("u1",), "node_uid": ""}, "deny", "NODE_UID_CHANGED"),
        ({"asked": ("u1", "b2")}, "deny", "INCARNATION_CHANGED"),
    ],
)
def test_each_fault_blocks(change, verdict, code):
    decision = judged(**change)
    assert outcome(decision) == (verdict, code)
    assert decision.valid_until is None


def test_every_reason_is_given():
    devices = [{"id": "a", "cc_mode": "off"}, {"id": "b"}, {"id": "c", "cc_mode": "off"}]
    decision = judged(asked=("x", "y"), age=99, source="x", complete=False, devices=devices)
    assert sorted(outcome(decision)[1:]) == [
        *("EVIDENCE_INCOMPLETE", "EVIDENCE_STALE", "INCARNATION_CHANGED", "NODE_UID_CHANGED"),
        *("RULE_ERROR", "RULE_FAILED", "SOURCE_NOT_ACCEPTED"),
    ]
    assert any(reason.message.endswith("for 'a', 'c'") for reason in decision.reasons)


def test_only_the_lab_accepts_mock_and_only_if_the_policy_does():
    decision = judged(source="mock", profile="lab-simulated")
    assert (decision.verdict, decision.profile) == ("allow", "lab-simulated")
    strict = {"accepted_sources": ["inventory"]}
    assert judged(strict, source="mock", profile="lab-simulated").verdict == "deny"


@pytest.mark.parametrize("facts", [{}, {"a": None}, {"a": {}}, {"a": {"b": None}}, {"a": 3}])
@pytest.mark.parametrize(
    "rule",
    [
        "node.a.b != 'off'",
        "node.a.b == 1 || true",
        "!(node['a']['b'] == 1 && false)",
        "true ? true : node.a.b",
        "[1].exists(x, x == 1 || node.a['b'] == x)",
        "size([node.a.b]) == 1",
        "size({'k': node.a.b}) == 1",
    ],
)
def test_a_missing_fact_never_allows_where_cel_would(rule, facts):
    assert outcome(judged({"node": [rule]}, facts=facts)) == ("indeterminate", "RULE_ERROR")
    assert judged({"node": [rule]}, facts={"a": {"b": 2}}).verdict == "allow"


@pytest.mark.parametrize("test", ["has(node.spot)", "'spot' in node"])
def test_a_rule_may_ask_whether_a_fact_is_there(test):
    policy = {"node": [f"!({test}) || node.spot == false"]}
    verdicts = [judged(policy, facts=f).verdict for f in ({}, {"spot": True}, {"spot": False})]
    assert verdicts == ["allow", "deny", "allow"]


@pytest.mark.parametrize(
    ("rule", "bad", "good"),
    [
        ("has(node.a) && node.a != 'off'", None, "on"),
        ("has(node.a) && node.a.b != 'off'", {"b": None}, {"b": "on", "unread": None}),
        ("has(node.a) && (node.a.b == 1 || true)", {}, {"b": 2}),
        ("node.a.all(link, link.state != 'down')", [{"state": None}], [{"state": "up"}]),
        ("node.a[0] != 'down'", [None], ["up"]),
        ("!('spot' in node.a)", [None], ["fast"]),
        ("node.a == 'eu'", "eu\0 no more", "eu"),
        ("size(node.a) == 2 && has(node.a.b) && node.a.b == 1", {"b": None}, {"b": 1, "c": 2}),
    ],
)
def test_a_null_never_allows_behind_a_test_or_in_a_list(rule, bad, good):
    assert outcome(judged({"node": [rule]}, facts={"a": bad})) == ("indeterminate", "RULE_ERROR")
    assert outcome(judged({"node": [rule]}, facts={"a": good})) == ("allow",)


@pytest.mark.parametrize(
    ("rule", "cases"),
    [
        ("!has(node.a.b)", [({"a": {}}, "allow"), ({}, "indeterminate")]),
        ("has(node.a)", [({"a\0b": 1}, "deny"), ({}, "deny"), ({"a": 1}, "allow")]),
        ("node.a == 1", [({"a": 1, "serial": 2**70}, "allow"), ({"a": 1}, "allow")]),
    ],
)
def test_a_verdict_does_not_depend_on_the_nodes_judged_before(rule, cases):
    for order in (cases, cases[::-1]):
        compiled.cache_clear()
        assert [
            (facts, judged({"node": [rule]}, facts=facts).verdict) for facts, _ in order
        ] == order


def test_a_loop_variable_is_no_fact():
    policy = {"device": ["device.links.all(node, node.up)"]}
    assert judged(policy, devices=[{"id": "a", "links": [{"up": True}]}]).verdict == "allow"
    assert judged(policy, devices=[{"id": "a", "links": [{"up": False}]}]).verdict == "deny"
    outer = {"node": ["node.region == 'eu' && [1].all(node, !has(.node.spot))"]}
    assert judged(outer, facts={"region": "eu", "spot": True}).verdict != "allow"


VALUES = st.sampled_from([None, True, 1, 1.0, 2, 70, "1", "on", [], {}, 2**70])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.fixed_dictionaries({}, optional={"mode": VALUES, "heat": VALUES}), max_size=4))
def test_allow_means_that_every_device_fits(devices):
    """The rules remember results between examples, so this also checks what they remember by."""
    rules = {"device": ["device.mode == 'on' || device.mode == true", "device.heat < 50"]}
    fits = [
        (each.get("mode") == "on" or each.get("mode") is True)
        and type(each.get("heat")) in (int, float)
        and each["heat"] < 50
        for each in devices
    ]
    named = [each | {"id": f"d{number}"} for number, each in enumerate(devices)]
    assert (judged(rules, devices=named).verdict == "allow") == (bool(fits) and all(fits))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"node": ["node.a =="]}, "Syntax error"),
        ({"node": ["device.a == 1"]}, "undeclared reference to 'device"),
        ({"device": ["1 + 1"]}, "gives int"),
        ({"node": ["true || " * 300 + "true"]}, "the limit is 2048"),
        ({"node": ["true"] * 65}, "up to 64"),
        ({"accepted_sources": []}, "accepted_sources"),
        ({"max_age_seconds": 0}, "max_age_seconds"),
        ({"name": "a b"}, "not a policy name"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(change, cause):
    with pytest.raises(RefusedError, match=cause):
        judged(change)


def test_a_rule_that_would_run_for_long_is_an_error():
    rule = "node.l.all(a, node.l.all(b, node.l.all(c, a + b + c >= 0)))"
    decision = judged({"node": [rule]}, facts={"l": list(range(2000))})
    assert outcome(decision) == ("indeterminate", "RULE_ERROR")


@pytest.mark.heavy
def test_the_offline_check_exits_0_only_for_allow(tmp_path):
    (policy := tmp_path / "policy.json").write_text(json.dumps(POLICY), encoding="utf-16")

    def check(*options, **changes):
        command = [CAPWARD, "placement", "check", "--policy", policy, "--evidence", "-", "--json"]
        text = json.dumps(EVIDENCE | changes)
        done = subprocess.run([*command, *options], input=text, capture_output=True, text=True)
        answer = json.loads(done.stdout)
        return done.returncode, answer.get("verdict") or answer["error"]

    assert check("--at", THEN) == (0, "allow")
    assert check("--at", THEN, source="mock") == (1, "deny")
    assert check() == (1, "indeterminate")
    code, error = check(devcies=[])
    assert (code, "unknown field `devcies`" in error) == (2, True)
    code, error = check(facts={"region": "\ud800"})
    assert (code, "half of a character" in error) == (2, True)


def test_a_stated_fact_that_is_not_text_is_refused():
    command = [CAPWARD, "placement", "collect", "mock", "--print", "n", "--fact", b"a=\xff"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "not UTF-8" in done.stderr) == (2, True)


def test_the_inventory_lists_accelerators_and_admits_what_it_cannot_read(tmp_path):
    (boot := tmp_path / "proc/sys/kernel/random").mkdir(parents=True)
    (boot / "boot_id").write_text("boot-1\n")
    for slot, kind in (("00:01", "0x030200"), ("00:02", "0x020000")):
        (folder := tmp_path / "sys/bus/pci/devices" / slot).mkdir(parents=True)
        for name, text in (("class", kind), ("vendor", "0x10de"), ("device", "0x2330")):
            (folder / name).write_text(f"{text}\n")
    seen = collectors.inventory({"region": "eu", "cpus": "999"}, tmp_path)
    assert (seen.incarnation, seen.complete, seen.facts["region"]) == ("boot-1", True, "eu")
    assert seen.facts["cpus"] != "999"
    assert [(each["id"], each["vendor"]) for each in seen.devices] == [("00:01", "0x10de")]
    (folder / "class").unlink()
    assert not collectors.inventory({}, tmp_path).complete
