"""Sign-in tokens, origins, the charts' history, and what the event stream sends."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from nats.aio.client import Client

from capward.errors import RefusedError
from capward.mesh.base.errors import SetupError
from capward.mesh.base.times import rfc3339
from capward.mesh.policy.authority import Authority
from capward.mesh.protocol import packets
from capward.mesh.protocol.workers import WorkerSnapshot
from capward.mesh.runtime.status import Histogram, ReplicaStatus
from capward.wire.mesh_pb2 import Mesh
from capward_gateway.events.broadcaster import EventBroadcaster
from capward_gateway.events.chart_points import KEPT_SECONDS, ChartHistory, percentile
from capward_gateway.events.outcomes import OUTCOMES_PER_TICK, LatestOutcomes
from capward_gateway.events.stream_limits import MAX_STREAMS, MAX_STREAMS_TOGETHER, check_room
from capward_gateway.events.subscriber import BACKLOG_BYTES, Subscriber
from capward_gateway.events.worker_changes import TELEMETRY_PER_TICK, WorkerChanges
from capward_gateway.origins import allowed_origins, check_origin
from capward_gateway.positions import PositionCipher
from capward_gateway.sign_in import LIFE_SECONDS, TokenSigner

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=100)
SIGNER = TokenSigner("nats://gateway:one@a:1")
NOW = 1_800_000_000


def test_a_token_holds_on_every_replica_for_its_own_key_until_it_expires():
    token, end = SIGNER.issue("link", "hash", NOW), NOW + LIFE_SECONDS["link"]
    replica = TokenSigner("tls://gateway:one@c:3,tls://gateway:one@d:3")
    assert replica.verify(token, "hash", end - 1)
    assert not SIGNER.verify(token, "hash", end)
    assert not SIGNER.verify(token, "other", NOW)
    assert not SIGNER.verify(token.replace("link", "session"), "hash", NOW)
    assert not TokenSigner("nats://gateway:new@a:1").verify(token, "hash", NOW)


@QUICK
@given(st.integers(0, 200), st.text("0123456789abcdef.é \n", max_size=2))
def test_no_edit_of_a_token_holds(place, text):
    token = SIGNER.issue("session", "hash", NOW)
    edited = token[: place % len(token)] + text + token[place % len(token) + 1 :]
    assert SIGNER.verify(edited, "hash", NOW) == (edited == token)


def test_origins_are_read_as_browsers_write_them():
    written = (
        " HTTPS://Ops.example.com/, http://localhost:3000,,https://a.example:443 http://[::1]:80"
    )
    assert allowed_origins(written) == {
        "https://ops.example.com",
        "http://localhost:3000",
        "https://a.example",
        "http://[::1]",
    }


@pytest.mark.parametrize("written", ["*", "null", "a.example", "https://*.example", "http://a/b"])
def test_what_is_no_origin_is_named(written):
    with pytest.raises(SetupError, match="CAPWARD_CORS_ORIGINS") as caught:
        allowed_origins(f"https://fine.example,{written}")
    assert written in str(caught.value)


@pytest.mark.parametrize(
    ("origin", "site", "allowed"),
    [
        ("http://mesh:8081", None, True),
        ("https://proxy.example", "same-origin", True),
        ("https://ops.example", "cross-site", True),
        ("http://mesh:8081", "cross-site", False),
        ("http://mesh:9", "same-site", False),
        ("http://mesh:9", None, False),
        ("null", None, False),
    ],
)
def test_only_its_own_page_and_named_sites_may_call(origin, site, allowed):
    headers = {"host": "mesh:8081", "origin": origin, "sec-fetch-site": site}
    if allowed:
        check_origin(headers, frozenset({"https://ops.example"}))
    else:
        with pytest.raises(RefusedError, match="CAPWARD_CORS_ORIGINS"):
            check_origin(headers, frozenset({"https://ops.example"}))


def dispatcher(name, started, fast=0, slow=0):
    done = {"SUCCEEDED": fast + slow}
    took = Histogram([0.1, 1.1], [fast, slow, 0], 0)
    counts = {"admitted": fast + slow}
    return ReplicaStatus(
        "dispatcher", name, "", rfc3339(started * 1000), [], counts, {"x": slow}, 0, done, took
    )


def test_history_counts_each_job_once_through_restarts_and_missed_surveys():
    history = ChartHistory()
    surveys = [
        [dispatcher("a", 0, fast=1000)],
        [dispatcher("a", 0, fast=1000, slow=10), dispatcher("old", 0, fast=500)],
        [],
        [dispatcher("a", 0, fast=1004, slow=10), dispatcher("new", NOW + 5, fast=3)],
    ]
    for number, replicas in enumerate(surveys):
        history.add(replicas, 7, 1000 * (NOW + 2 * number))
    found = [
        (p.seconds, p.admitted, p.outcomes, p.refusals, p.waiting, p.p50) for p in history.points
    ]
    assert found == [
        (2, 10, {"SUCCEEDED": 10}, {"x": 10}, 7, 0.6),
        (2, 0, {}, {}, None, None),
        (2, 7, {"SUCCEEDED": 7}, {}, 7, 0.05),
    ]
    history.add([], 0, 1000 * (NOW + KEPT_SECONDS + 5))
    assert len(history.points) == 2


@QUICK
@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.sampled_from([0.5, 0.95, 0.99]))
def test_a_percentile_lies_in_the_bucket_of_the_true_one(buckets, share):
    true = next(b for n, b in enumerate(sorted(buckets), 1) if n >= share * len(buckets))
    found = percentile([1, 2, 3], [buckets.count(each) for each in range(4)], share)
    assert min(true, 3) <= found <= min(true + 1, 3)


@QUICK
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("xyz-"), st.booleans())))
def test_a_subscribers_copy_of_the_fleet_ends_up_equal_to_it(steps):
    changes, fleet, copy = WorkerChanges(), {}, {}
    for load, (name, pool, turn) in enumerate([*steps, ("a", "x", True)]):
        fleet[name] = WorkerSnapshot(name, pool, cpu_load=load)
        if pool == "-":
            del fleet[name]
        changes.mark_changed([name])
        if turn:
            changed, removed = changes.take(fleet)
            copy = {n: w for n, w in copy.items() if n not in removed}
            copy |= {worker.worker_id: worker for worker in changed}
    assert copy == fleet


def test_telemetry_takes_turns_and_a_change_of_standing_does_not_wait():
    changes = WorkerChanges()
    fleet = {str(n): WorkerSnapshot(str(n)) for n in range(4 * TELEMETRY_PER_TICK)}
    changes.mark_changed(fleet)
    assert len(changes.take(fleet)[0]) == len(fleet)
    told = set()
    for beat in range(1, 5):
        fleet = {name: replace(worker, last_heartbeat_ms=beat) for name, worker in fleet.items()}
        fleet["7"] = replace(fleet["7"], reason=str(beat))
        changes.mark_changed(fleet)
        changed = {worker.worker_id for worker in changes.take(fleet)[0]}
        assert "7" in changed
        assert len(changed) == TELEMETRY_PER_TICK + 1
        told |= changed
    assert told == fleet.keys()


async def test_a_subscriber_that_falls_behind_starts_again_from_the_whole_state():
    subscriber, state = Subscriber(frozenset({"workers"})), [b"whole"]
    frames = subscriber.frames(lambda kind: state, lambda: True)
    assert await anext(frames) == b"whole"
    subscriber.offer("status", b"unwanted")
    subscriber.offer("workers", b"change")
    assert await anext(frames) == b"change"
    for _ in range(100):
        subscriber.offer("workers", bytes(BACKLOG_BYTES // 4))
    state = [b"whole again"]
    assert await anext(frames) == b"whole again"
    subscriber.close()
    assert [data async for data in frames] == []


async def test_streams_that_are_asked_for_at_once_do_not_pass_the_limit():
    replica = SimpleNamespace(
        revision=SimpleNamespace(epoch="e", number=1),
        authority=Authority(),
        on_change=lambda _: None,
    )
    events = EventBroadcaster(SimpleNamespace(bus=SimpleNamespace(nats=Client())), replica)
    streams = [
        events.watch(Subscriber(frozenset({"registry"})), "", lambda: True)
        for _ in range(MAX_STREAMS + 5)
    ]
    served = [await anext(stream, None) for stream in streams]
    assert [bool(data) for data in served] == [True] * MAX_STREAMS + [False] * 5
    for stream in streams:
        await stream.aclose()


@pytest.mark.parametrize(
    ("open_streams", "holder", "quota", "code"),
    [
        ({"a": 2}, "a", 2, "quota_exceeded"),
        ({"a": MAX_STREAMS}, "a", 1000, "overloaded"),
        ({"a": MAX_STREAMS, "": MAX_STREAMS}, "b", 1, None),
        ({"others": MAX_STREAMS_TOGETHER}, "b", 1, "overloaded"),
        ({"others": MAX_STREAMS_TOGETHER}, "", 0, None),
    ],
)
def test_no_tenant_takes_all_streams_or_any_of_the_operators(open_streams, holder, quota, code):
    try:
        found = check_room(open_streams, holder, quota)
    except RefusedError as error:
        found = error.code
    assert found == code


def test_a_flood_of_outcomes_neither_hides_nor_shows_in_another_tenants():
    outcomes, followed = LatestOutcomes(), {"", "quiet"}
    for tenant in ["quiet", *["busy"] * (2 * OUTCOMES_PER_TICK)]:
        outcomes.add(packets.wrap("dispatcher", Mesh(tenant=tenant)), followed)
    found = {
        scope: ({item["tenant"] for item in event["items"]}, event["skipped"])
        for scope, event in outcomes.take()
    }
    assert found == {"quiet": ({"quiet"}, 0), "": ({"busy"}, OUTCOMES_PER_TICK + 1)}
    assert list(outcomes.take()) == []


@QUICK
@given(st.integers(0, 2**52 - 2))
def test_a_disguised_position_comes_back_and_shows_no_distance(position):
    mine, theirs = PositionCipher(b"secret", "a"), PositionCipher(b"secret", "b")
    assert mine.reveal(mine.hide(position)) == position
    assert mine.hide(position) not in (position, theirs.hide(position))
    assert abs(mine.hide(position + 1) - mine.hide(position)) > 10**6
