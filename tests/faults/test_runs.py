"""Short runs of the harness. The limit on resumption is left to `python -m tests.faults`."""

import pytest

from tests.faults.checker import Checker
from tests.faults.history import Fault
from tests.faults.run import LIVENESS_SECONDS, Options, run
from tests.faults.unguarded.sitecustomize import GUARDS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

OUTAGE = LIVENESS_SECONDS + 1
GENEROUS_SECONDS = 60


def test_the_properties_hold_under_faults(tmp_path):
    faults = [Fault("pause", "verifier", OUTAGE), Fault("fill", "evidence")]
    killed = ("worker", "dispatcher", "payloads", "redis", "everything")
    faults += [Fault("kill", target) for target in killed]
    history = run(tmp_path, [*faults, Fault("kill", "nats", OUTAGE)], Options())
    assert Checker(history, GENEROUS_SECONDS).violations() == {}
    assert {"overloaded", "schema_validation_failed"} <= {s.refusal for s in history.submissions}
    assert any(history.revoked.values())
    assert {*history.stock, *history.served} <= {got.worker for got in history.deliveries}
    assert {seen.what for seen in history.sightings} >= {
        *("outcome", "progress", "listing", "receipt", "result in a bundle"),
        *("result in the client", "result on the payload port", "result over HTTP"),
    }


def test_the_properties_hold_when_a_cluster_loses_its_leader(tmp_path):
    history = run(tmp_path, [Fault("kill", "leader"), Fault("roll", "nats")], Options(cluster=True))
    assert Checker(history, GENEROUS_SECONDS).violations() == {}


def test_the_properties_hold_for_placed_jobs(tmp_path):
    faults = [Fault("pause", "evaluator", 2), Fault("kill", "dispatcher"), Fault("kill", "redis")]
    history = run(tmp_path, faults, Options(placed=True))
    assert Checker(history, GENEROUS_SECONDS).violations() == {}
    assert any('"placement":' in leaf and '"job.dispatch"' in leaf for leaf in history.leaves)


def test_the_checker_notices_each_guard_that_is_removed(tmp_path):
    """All at once, since a mesh takes seconds to start. Each has a violation of its own."""
    noticed_as = {
        "first_decision": ("outcome", "ended more than once"),
        "schema": ("permission", "got the invalid payload"),
        "allow_list": ("permission", "is not allowed job."),
        "revocation": ("permission", "after its revocation"),
        "own_outcomes": ("isolation", "saw the outcome of", "saw the progress of"),
        "own_reads": ("isolation", "saw the listing of", "saw the result in /memory of"),
        "served_tenants": ("isolation", "does not serve that tenant"),
        "one_of_an_id": ("isolation", "while it ran that id for"),
        "intent": ("evidence", "ms before its intent"),
        "stored_before_reply": ("registry", "was acknowledged, and is lost"),
        "outage_clock": ("outage", "which was healthy"),
        "renewed_pull": ("resumption", "by bus never resumed"),
    }
    assert noticed_as.keys() == GUARDS.keys()
    faults = [Fault("pause", "evaluator", 6), Fault("kill", "registry")]
    faults += [Fault("pause", "verifier", OUTAGE + 1), Fault("kill", "nats")]
    history = run(tmp_path, faults, Options(without=tuple(GUARDS), last_patience=3))
    history.harms = [harm for harm in history.harms if harm.cause != "stall"]  # they would excuse
    found = Checker(history).violations()
    missed = [
        guard
        for guard, (name, *phrases) in noticed_as.items()
        for words in phrases
        if words not in "\n".join(found.get(name, ()))
    ]
    assert not missed
