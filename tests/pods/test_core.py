"""The rules, with every port faked."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import capward_reaper as reaper
from capward_reaper import Answer, ConfigurationError, Credentials, Intent, Outcome, Policy, schemas
from capward_reaper.core.planning import EARLIER_INTENTS
from capward_reaper.core.selection import select
from tests.pods.fakes import NOW, POLICY, FakePorts, pod, validator

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.mark.parametrize(
    ("listed", "action", "reason"),
    [
        (pod("a", 24), "delete", "expired"),
        (pod("a", phase="Failed"), "delete", "expired"),
        (pod("a", 23.999), "keep", "too_young"),
        (pod("a", phase="Running"), "keep", "not_finished"),
        (pod("a", phase="Pending"), "keep", "not_finished"),
        (pod("a", terminating=True), "keep", "terminating"),
        (pod("a", phase="Unknown"), "doubtful", "phase_unknown"),
        (pod("a", container_running=True), "doubtful", "container_running"),
        (pod("a", finished_at=None), "doubtful", "finish_time_unknown"),
        (pod("a", finished_at=datetime(2020, 1, 1)), "doubtful", "finish_time_unknown"),
        (pod("a", finished_at=datetime.fromtimestamp(0, UTC)), "doubtful", "finish_time_unknown"),
        (pod("a", -1), "doubtful", "finished_in_future"),
        (pod("a", uid=""), "doubtful", "identity_missing"),
        (pod("a", resource_version=""), "doubtful", "identity_missing"),
        (pod("a", namespace="other"), "doubtful", "out_of_scope"),
        (pod("a", labels={"app": "web"}), "doubtful", "out_of_scope"),
    ],
)
def test_each_pod_gets_a_reason(listed, action, reason):
    [verdict] = select([listed], POLICY, NOW)
    assert (verdict.action, verdict.reason) == (action, reason)


def test_a_pod_that_is_listed_twice_is_doubtful():
    assert {each.reason for each in select([pod("a"), pod("a")], POLICY, NOW)} == {"listed_twice"}


def test_the_default_is_the_oldest_hundred():
    world = FakePorts(*(pod(f"p{hours}", hours) for hours in range(25, 130)))
    report = world.apply()
    assert world.deleted == [f"p{hours}" for hours in range(129, 29, -1)]
    assert [each.reason for each in report.pods[100:]] == ["over_limit"] * 5


@pytest.mark.parametrize(
    "selector",
    ["", " ", ",", "a=b,", "a=b,,c", "a=b&watch=1", "a=$(X)", "a in ()", "a=b\nc", "é", "a" * 3000],
)
def test_a_blank_or_broken_selector_is_refused(selector):
    with pytest.raises(ConfigurationError, match="selector"):
        Policy("etl", selector)


@pytest.mark.parametrize(
    "change",
    [
        *({"namespace": name} for name in ("", "*", "a,b", "a/../b", "Etl", "etl\n", None)),
        *({"limit": limit} for limit in (0, -1, 1.5, True)),
        *({"min_age_seconds": age} for age in (-1, float("nan"), 10**20)),
    ],
)
def test_a_bad_policy_is_refused(change):
    with pytest.raises(ConfigurationError):
        Policy(**{"namespace": "etl", "selector": "a=b"} | change)


def test_events_surround_each_delete():
    world = FakePorts(pod("new", 30), pod("old", 50), pod("young", 1))
    report = world.apply()
    assert world.steps == [
        ("operation_started", None),
        *((step, "old") for step in ("delete_intent", "DELETE", "delete_outcome")),
        *((step, "new") for step in ("delete_intent", "DELETE", "delete_outcome")),
        ("operation_completed", None),
    ]
    assert [each["sequence"] for each in world.events] == [1, 2, 3, 4, 5, 6]
    assert (report.status, report.evidence_status) == ("succeeded", "complete")
    assert report.evidence_durability == "process_ordered"
    assert report.credentials == world.credentials


def test_a_run_with_nothing_to_do_still_leaves_evidence():
    world = FakePorts()
    assert world.apply().status == "succeeded"
    assert [step for step, _ in world.steps] == ["operation_started", "operation_completed"]


@pytest.mark.parametrize(
    ("sequence", "deleted"), [(1, ""), (2, ""), (3, "a"), (4, "a"), (5, "ab"), (6, "ab")]
)
def test_a_failed_event_stops_the_run(sequence, deleted):
    world = FakePorts(pod("a"), pod("b"), failing={sequence})
    report = world.apply()
    assert world.deleted == [each.pod.name for each in report.deletions] == list(deleted)
    assert len(report.not_attempted) == 2 - len(deleted)
    assert (report.status, report.evidence_status) == ("failed", "incomplete")
    assert report.failure.code == "evidence_failed"
    assert "hunter2" not in repr(report)
    if 1 < sequence < 6:
        assert world.events[-1]["evidence_status"] == "incomplete"


@pytest.mark.parametrize(
    ("answer", "outcomes", "failure"),
    [
        (Answer(Outcome.ALREADY_GONE), ["already_gone", "deleted"], None),
        (Answer(Outcome.CHANGED), ["changed", "deleted"], None),
        (Answer(Outcome.FAILED, "\U0001f600" * 50_000), ["failed", "deleted"], "delete_failed"),
        (Answer(Outcome.FAILED, unreachable=True), ["failed"], "delete_failed"),
        (Answer(Outcome.UNKNOWN), ["unknown"], "delete_unknown"),
        (TimeoutError(), ["unknown"], "delete_unknown"),
        (None, ["unknown"], "delete_unknown"),
    ],
)
def test_outcomes_stay_apart(answer, outcomes, failure):
    world = FakePorts(pod("a"), pod("b"), answers={"a": answer})
    report = world.apply()
    assert [each["outcome"] for each in world.events if "outcome" in each] == outcomes
    assert (report.failure and report.failure.code) == failure
    assert report.evidence_status == "complete"


@pytest.mark.parametrize(
    "credentials",
    [
        Credentials("kubeconfig", "prod", explicit=False),
        Credentials("kubeconfig", None, explicit=True),
        Credentials("in_cluster", None, explicit=False),
        Credentials("auto", None, explicit=True),
    ],
)
def test_apply_refuses_ambient_credentials(credentials):
    world = FakePorts(pod("a"))
    world.credentials = credentials
    with pytest.raises(ConfigurationError, match="explicit"):
        world.apply()
    assert world.steps == []


@pytest.mark.parametrize("publisher", [None, SimpleNamespace(durability="fsync")])
def test_apply_needs_a_publisher_that_declares_its_durability(publisher):
    world = FakePorts(pod("a"))
    with pytest.raises(ConfigurationError, match="publisher"):
        world.apply(publisher=publisher)
    assert world.steps == []


def test_the_operation_id_follows_the_work_and_the_run_id_is_fresh():
    first = FakePorts(pod("a"), pod("b")).apply(Policy("etl", "app=etl,!x"))
    again = FakePorts(pod("b"), pod("a")).apply(
        Policy("etl", " !x , app == etl"), clock=lambda: NOW + timedelta(hours=1)
    )
    assert first.operation_id == again.operation_id
    assert first.run_id != again.run_id
    different = [
        FakePorts(pod("a")).apply(),
        FakePorts(pod("a", uid="other")).apply(),
        FakePorts(pod("a", resource_version="8")).apply(),
        FakePorts(pod("a")).apply(Policy("etl", "app=etl", limit=5)),
    ]
    assert len({each.operation_id for each in different}) == 4


def test_open_intents_are_compared_with_a_fresh_inventory():
    world = FakePorts(pod("a", labels={}), pod("b", terminating=True), pod("c", 1, uid="new"))
    intents = [Intent("op", "run", "etl", pod(name).ref) for name in "abcd"]
    history = SimpleNamespace(open_intents=lambda namespace: intents)
    report = world.apply(history=history)
    presences = [each.presence for each in report.earlier_intents]
    assert presences == ["present", "terminating", "replaced", "absent"]
    assert world.deleted == []
    assert not report.more_earlier_intents
    intents *= EARLIER_INTENTS
    assert reaper.plan(POLICY, inventory=world, history=history).more_earlier_intents


traits = st.fixed_dictionaries(
    {"hours": st.integers(-5, 100)},
    optional={
        "phase": st.sampled_from(["Failed", "Running", "Unknown"]),
        "terminating": st.booleans(),
        "labels": st.sampled_from([{}, {"app": "etl", "x": "y"}]),
    },
)
inventories = st.lists(traits, max_size=10).map(
    lambda found: [pod(f"p{index}", **each) for index, each in enumerate(found)]
)


@seeded
@given(inventories, st.integers(1, 5), st.randoms())
def test_apply_deletes_the_oldest_expired_pods_as_planned_in_any_order(listed, limit, random):
    policy = Policy("etl", "app=etl", limit=limit)
    planned = reaper.plan(policy, inventory=FakePorts(*listed), clock=lambda: NOW)
    world = FakePorts(*random.sample(listed, len(listed)))
    assert world.apply(policy).pods == planned.pods
    expired = sorted(
        (each.finished_at, each.name)
        for each in listed
        if each.labels and not each.terminating and each.phase in ("Succeeded", "Failed")
        if each.finished_at <= NOW - timedelta(hours=24)
    )
    assert world.deleted == [name for _, name in expired[:limit]]


@seeded
@given(st.lists(st.sampled_from(Outcome), max_size=6), st.sets(st.integers(1, 14), max_size=3))
@pytest.mark.heavy
def test_whatever_fails_no_delete_lacks_its_intent(outcomes, failing):
    answers = {f"p{index}": Answer(outcome) for index, outcome in enumerate(outcomes)}
    world = FakePorts(*map(pod, answers), failing=failing, answers=answers)
    report = world.apply()
    for at, (step, name) in enumerate(world.steps):
        assert step != "DELETE" or world.steps[at - 1] == ("delete_intent", name)
    assert len(set(world.deleted)) == len(world.deleted)
    assert 2 * len(world.deleted) < min(failing, default=99)
    whole = len(world.events) == 2 + 2 * len(world.deleted) and (
        world.events[-1]["sequence"] == len(world.events)
    )
    assert (report.evidence_status == "complete") == whole
    assert whole or report.status == "failed"
    validator("apply-report").validate(json.loads(msgspec.json.encode(report)))


@pytest.mark.parametrize("name", schemas.TYPES)
def test_the_published_schemas_are_current(name):
    published = validator(name)
    published.check_schema(published.schema)
    assert published.schema == json.loads(schemas.generate(name)), "run deploy/dev generate"
    assert not published.is_valid({"event": "delete_intent", "report": "apply"})


def test_neither_the_core_nor_the_command_loads_more_than_it_needs():
    for module, unwanted in (
        ("capward_reaper", {"httpx", "nats", "ruamel", "capward_reaper.cluster"}),
        ("capward_cli.main", {"capward_reaper"}),
    ):
        script = f"import sys, {module}; print(*sys.modules)"
        loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
        assert module in loaded
        assert not unwanted & set(loaded)
