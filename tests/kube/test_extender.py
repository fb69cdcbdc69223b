"""The extender between a cluster in memory and a scripted gateway: races and failures."""

import threading
from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest

from capward.errors import RefusedError, UnavailableError
from capward.mesh.edge.placement import Candidate
from capward_kube import evaluator, extender, pod_retries
from capward_kube.extender import BindCall, FilterCall, PreemptCall
from capward_kube.node_filter import NodeFilter
from capward_kube.object_metadata import Metadata, Object

POD = Object(Metadata("pod", "team", "pod-uid"))


class FakeClusterAndGateway:
    """The cluster and the gateway. `steps` has what was written to either, in order."""

    def __init__(self):
        self.policy, self.now = "strict", 0
        self.known = {name: Candidate(name, f"uid-{name}", "boot") for name in ("good", "bad")}
        self.live = dict(self.known)
        self.codes = {"bad": "RULE_FAILED"}
        self.steps, self.asked, self.scripted, self.changes = [], [], {}, {}
        self.failure = None

    async def policy_of(self, namespace):
        if isinstance(self.policy, Exception):
            raise self.policy
        return self.policy

    async def node(self, name):
        return self.live[name]

    async def bind(self, namespace, pod, uid, node, annotations):
        self.steps.append(f"bind {node}")
        if self.failure:
            raise self.failure

    async def unbound_pods(self, namespace):
        if self.failure:
            raise self.failure
        return ["gone", "pod"]

    async def annotate(self, namespace, pod, annotations):
        if pod == "gone":
            raise RefusedError("not_found", "gone")
        self.steps.append("retry")

    def decision(self, node):
        code = self.codes.get(node)
        found = {"verdict": "deny" if code else "allow", "node": node, "policy": "strict"}
        found |= {"reasons": [{"code": code, "message": "no"}] if code else []}
        found |= {"profile": "production", "mode": "enforce", "incarnation": "boot"}
        return found | self.changes

    def respond(self, request):
        route, body = request.path.rpartition("/")[2], request.json
        self.asked.append(body)
        if route in self.scripted:
            return self.scripted[route]()
        if route == "filter":
            return 200, {"items": [self.decision(each["node"]) for each in body["nodes"]]}
        if route == "outcome":
            self.steps.append(f"{body['result']} {body['code']}".strip())
            return 204, b""
        if body["node"] in self.codes:
            return 200, {"decision": self.decision(body["node"])}
        self.steps.append("intent")
        return 200, {"decision": self.decision(body["node"]), "operation": "op"}


@pytest.fixture
async def world(serve):
    own = FakeClusterAndGateway()
    client = evaluator.EvaluatorClient(serve(own.respond).url, "key", "")
    node_filter = NodeFilter(SimpleNamespace(known=own.known), client)
    own.retrier = pod_retries.PodRetrier(own, node_filter, lambda: own.now)
    own.counts = Counter()
    own.extender = extender.Extender(own, client, node_filter, own.retrier, own.counts)
    yield own
    await client.close()


async def filter_nodes(world, *names):
    return await world.extender.filter(FilterCall(POD, list(names or ("good", "bad"))))


async def bind(world, node="good"):
    answer = await world.extender.bind(BindCall("pod", "team", node, "pod-uid"))
    await world.extender.drain(20)
    return answer["Error"]


async def preempt(world):
    victims = dict.fromkeys(("good", "bad"), msgspec.Raw(b"{}"))
    return list((await world.extender.preempt(PreemptCall(POD, victims)))["NodeNameToMetaVictims"])


async def test_the_intent_comes_before_the_binding_and_the_outcome_after(world):
    answer = await filter_nodes(world, "good", "bad", "new")
    assert answer["NodeNames"] == ["good"]
    refused = answer["FailedAndUnresolvableNodes"]
    assert (refused["bad"], refused["new"][:12]) == ("RULE_FAILED: no", "NODE_UNKNOWN")
    assert world.asked[0]["mode"] == "enforce"
    assert await preempt(world) == ["good"]
    assert await bind(world) == ""
    assert world.steps == ["intent", "bind good", "bound"]


BROKEN = {
    "dropped": None,
    "error": (500, {"code": "internal_error", "error": "oops"}),
    "revoked key": (401, {"code": "unauthenticated", "error": "no"}),
    "proxy's page": (200, b"<html>"),
    "no items": (200, {"items": []}),
    "no content": (204, b""),
}


@pytest.mark.parametrize("fault", BROKEN)
async def test_no_failure_of_the_mesh_reads_as_allow(world, fault):
    await filter_nodes(world)
    world.scripted = dict.fromkeys(("filter", "bindings"), lambda: BROKEN[fault])
    assert (await bind(world)).startswith("EVALUATOR_UNAVAILABLE")
    answer = await filter_nodes(world)
    assert (answer["NodeNames"], await preempt(world), world.steps) == ([], [], [])
    assert answer["FailedAndUnresolvableNodes"]["good"].startswith("EVALUATOR_UNAVAILABLE")


async def test_a_silent_mesh_blocks(world, monkeypatch):
    monkeypatch.setattr(evaluator, "ANSWER_SECONDS", 0.05)
    release = threading.Event()
    world.scripted["filter"] = lambda: release.wait(30) and None
    answer = await filter_nodes(world)
    release.set()
    assert "timed out" in answer["FailedAndUnresolvableNodes"]["good"]


async def test_the_counts_tell_a_refusal_from_a_mesh_that_is_away(world):
    await filter_nodes(world)
    await bind(world)
    await bind(world)
    await filter_nodes(world, "bad")
    world.scripted["filter"] = lambda: (503, {"code": "unavailable", "error": "away"})
    await filter_nodes(world)
    kinds = ("filter_passed", "bound", "not_bound", "filter_refused", "filter_failed")
    assert world.counts == dict.fromkeys(kinds, 1)


async def test_only_the_word_allow_passes_a_node(world):
    world.changes = {"verdict": "indeterminate", "mode": "observe"}
    assert (await filter_nodes(world))["NodeNames"] == []


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"live": {"good": Candidate("good", "other", "boot")}}, "NODE_UID_CHANGED"),
        ({"live": {"good": Candidate("good", "uid-good", "again")}}, "INCARNATION_CHANGED"),
        ({"codes": {"good": "EVIDENCE_STALE"}}, "EVIDENCE_STALE"),
        ({"policy": ""}, "TENANT_UNRESOLVED"),
        ({"policy": UnavailableError("the API server")}, "the API server"),
    ],
)
async def test_a_change_after_the_filter_stops_the_binding(world, change, code):
    await filter_nodes(world)
    vars(world).update(change)
    assert (await bind(world)).startswith(code)
    assert world.steps == []


async def test_the_binding_is_judged_by_the_present_policy_and_the_filtered_incarnation(world):
    world.known["good"] = world.live["good"] = Candidate("good", "uid-good")  # it has no boot id
    await filter_nodes(world)
    world.policy = "stricter"
    await bind(world)
    assert (world.asked[1]["policy"], world.asked[1]["incarnation"]) == ("stricter", "boot")


async def test_only_a_node_that_passed_is_bound_and_only_once(world, monkeypatch):
    assert (await bind(world)).startswith("NODE_NOT_FILTERED")
    await filter_nodes(world)
    assert (await bind(world, "bad")).startswith("NODE_NOT_FILTERED")
    await filter_nodes(world)
    assert [await bind(world), (await bind(world))[:17]] == ["", "NODE_NOT_FILTERED"]
    monkeypatch.setattr(extender, "REMEMBERED_PODS", 1)
    await filter_nodes(world)
    await world.extender.filter(FilterCall(Object(Metadata("b", "team", "b")), ["good"]))
    assert (await bind(world)).startswith("NODE_NOT_FILTERED")


async def test_an_allow_is_not_used_without_a_stored_intent_or_after_its_life(world):
    await filter_nodes(world)
    world.changes = {"valid_until": "2001-01-01T00:00:00Z"}
    assert (await bind(world)).startswith("EVIDENCE_STALE")
    world.changes = {}
    await filter_nodes(world)
    world.scripted["bindings"] = lambda: (200, {"decision": world.decision("good")})
    assert "not stored" in await bind(world)
    assert world.steps == ["intent", "failed EVIDENCE_STALE"]


@pytest.mark.parametrize(
    ("failure", "outcome"),
    [
        (RefusedError("conflict", "bound already"), "failed conflict"),
        (UnavailableError("no answer"), "unknown unavailable"),
    ],
)
async def test_a_binding_that_fails_has_its_outcome_stored_after_an_outage(world, failure, outcome):
    await filter_nodes(world)
    world.failure = failure
    world.scripted["outcome"] = lambda: world.scripted.clear()  # drops one request
    assert await bind(world) == str(failure)
    assert world.steps == ["intent", "bind good", outcome]


async def test_many_refusals_are_told_by_code_and_the_lab_profile_is_named(world):
    for n in range(11):
        world.known[f"n{n}"], world.codes[f"n{n}"] = Candidate(f"n{n}"), "RULE_FAILED"
    world.changes = {"profile": "lab-simulated"}
    refused = (await filter_nodes(world, *world.known))["FailedAndUnresolvableNodes"]
    assert set(refused.values()) == {"[lab-simulated] RULE_FAILED"}


async def retries(world):
    world.steps.clear()
    await world.retrier.retry_changed()
    return world.steps == ["retry"]


@pytest.mark.parametrize("change", [{"codes": {}}, {"policy": "other"}])
async def test_waiting_pods_are_retried_once_and_only_on_news(world, change):
    await filter_nodes(world, "bad")
    assert not await retries(world)
    vars(world).update(change)
    assert [await retries(world), await retries(world)] == [True, False]


async def test_a_flapping_reason_retries_seldom_and_an_allow_at_once(world):
    async def after(code):
        await filter_nodes(world, "bad")
        world.codes = {"bad": code}
        return await retries(world)

    assert not await after("EVALUATOR_UNAVAILABLE")
    world.codes = {"bad": "RULE_FAILED"}
    assert [await after("EVIDENCE_STALE"), await after("RULE_FAILED")] == [True, False]
    world.now += pod_retries.NEW_REASON_SECONDS
    assert [await retries(world), await after("")] == [True, True]


async def test_a_retry_that_fails_is_owed_until_the_pod_is_forgotten(world):
    await filter_nodes(world, "bad")
    world.codes, world.failure = {}, UnavailableError("away")
    with pytest.raises(UnavailableError):
        await world.retrier.retry_changed()
    world.codes, world.failure = {"bad": "RULE_FAILED"}, None
    assert await retries(world)
    await filter_nodes(world, "bad")
    world.codes, world.now = {}, pod_retries.FORGET_SECONDS + 1
    assert not await retries(world)
