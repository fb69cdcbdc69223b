"""What the validator decides without a server: identity, repeated keys, turns and shedding."""

import hashlib
import json
from base64 import b64decode
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capward.errors import RefusedError, UnavailableError
from capward.mesh.api.validator import Submission
from capward.mesh.policy.authority import Authority
from capward.mesh.policy.callers import Caller
from capward.mesh.policy.records import Tenant
from capward.mesh.protocol import payloads
from capward.wire.cap_pb2 import JobRequest
from capward.wire.packet_pb2 import BusPacket
from capward_validator import overload, requests
from capward_validator.removals import Removals
from capward_validator.turns import Turns, Waiting
from capward_validator.validation import content_of

ACME, OPERATOR = Caller("acme", "key:app"), Caller("", "bus:cron")
QUICK = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def read(caller=ACME, envelope=None, **fields):
    request = {"job_id": "j", "topic": "job.a", "context_ptr": "redis://ctx/j"} | fields
    packet = BusPacket(
        sender_id="s", trace_id="t", protocol_version=1, job_request=request, **envelope or {}
    )
    return requests.from_packet(packet, caller, 0)


def passed_on(candidate):
    return JobRequest.FromString(b64decode(candidate.fields["request"]))


def claims(tenant):
    places = [{"tenant_id": tenant}, {"identity": {"tenant_id": tenant}}]
    places.append({"meta": {"tenant_id": tenant, "idempotency_key": "order-42"}})
    return [
        *places,
        *({"compensation": each} for each in places),
        {"envelope": {"identity": {"tenant_id": tenant}}},
    ]


@pytest.mark.parametrize("claim", claims("victim"))
def test_naming_another_tenant_is_refused_under_ones_own(claim):
    found = read(**claim)
    assert (found.fault.code, found.fields["tenant"]) == ("forbidden", "acme")
    assert "idempotency" not in found.fields
    assert b"victim" not in passed_on(found).SerializeToString()


@pytest.mark.parametrize("claim", claims("one")[1:])
def test_the_operator_names_one_tenant_anywhere_but_not_two(claim):
    assert read(OPERATOR, **claim).tenant == passed_on(read(OPERATOR, **claim)).tenant_id == "one"
    both = read(OPERATOR, tenant_id="two", **claim)
    assert (both.fault.code, both.tenant) == ("invalid_request", "default")


@pytest.mark.parametrize(("caller", "tenant"), [(ACME, "acme"), (OPERATOR, "default")])
def test_identity_comes_from_the_login_and_claims_become_labels(caller, tenant):
    claimed = {
        "principal_id": "ceo",
        "meta": {"actor_id": "root", "actor_type": 1},
        "identity": {"principal_id": "ceo", "delegation_id": "d"},
        "dispatch": {"dispatch_id": "forged"},
        "env": {"tenant_id": "victim", "other": "kept"},
    }
    request = passed_on(read(caller, compensation=claimed, **claimed))
    for part in (request, request.compensation):
        assert {part.tenant_id, part.meta.tenant_id, part.identity.tenant_id} == {tenant}
        assert {part.principal_id, part.meta.actor_id, part.identity.actor_id} == {caller.actor}
        assert not part.HasField("dispatch")
        assert (part.meta.actor_type, part.identity.delegation_id) == (0, "")
        assert dict(part.env) == {"tenant_id": tenant, "other": "kept"}
        assert part.labels["capward.on_behalf_of"] == "ceo"
        assert set(part.labels.values()) == {"ceo", "root", "human", "d", "victim"}


def test_the_fingerprint_is_of_the_request_as_submitted():
    sent = JobRequest(job_id="j", topic="job.a", context_ptr="redis://ctx/j", principal_id="p")
    digest = hashlib.blake2b(sent.SerializeToString(deterministic=True), digest_size=12)
    assert read(principal_id="p").fields["fingerprint"] == digest.hexdigest()


def test_a_pointer_names_an_upload_of_the_login_and_only_on_the_bus():
    assert read(context_ptr="redis://input:j:1").key == payloads.upload_key("acme", "input:j:1")
    assert read(OPERATOR, tenant_id="acme").key == payloads.upload_key("", "ctx/j")
    child = JobRequest(job_id="j", topic="job.a", context_ptr="redis://ctx/j")
    found = requests.from_submission(Submission(child.SerializeToString(), "t", ACME), 0)
    assert (found.fault.code, found.key) == ("invalid_pointer", "")


def test_a_key_submits_only_on_its_topics():
    limited = Caller("acme", "key:app", ("job.ocr.*",))
    assert read(limited, topic="job.ocr.scan").fault is None
    assert read(limited).fault.code == "topic_not_allowed"


@st.composite
def strings(draw):
    """Few different ones, each spelt in many ways."""
    text = draw(st.sampled_from(["", "n", ":", "a:", '"', "\\", "u003a", "\\u003a", "é", "{"]))
    spellings = ([json.dumps(c)[1:-1], f"\\u{ord(c):04x}", f"\\u{ord(c):04X}"] for c in text)
    return '"' + "".join(draw(st.sampled_from(each)) for each in spellings) + '"'


def containers(inner):
    members = st.tuples(strings(), st.sampled_from([":", " : "]), inner).map("".join)
    return st.one_of(
        st.lists(inner, max_size=3).map(lambda items: f"[{','.join(items)}]"),
        st.lists(members, max_size=4).map(lambda items: f"{{{','.join(items)}}}"),
    )


@QUICK
@given(st.recursive(strings() | st.sampled_from(["1", "null", "2.5"]), containers, max_leaves=10))
def test_a_payload_is_refused_exactly_if_an_object_repeats_a_key(text):
    text, repeats = text + " " * (len(text) % 3 * 40_000), []  # a large one is searched otherwise
    json.loads(text, object_pairs_hook=lambda pairs: repeats.append(len(dict(pairs)) < len(pairs)))
    if any(repeats):
        with pytest.raises(RefusedError, match="twice"):
            payloads.parse_unambiguous(text.encode())
    else:
        assert payloads.parse_unambiguous(text.encode()) == json.loads(text)


@pytest.mark.parametrize(
    "data",
    [
        rb'{"n": 1, "n": "\u003a"}',  # as many colons as the value has
        b'{"n": ' + b"[" * 900 + b"]" * 900 + b', "n": 1}',
        *(rb'"\ud800"', rb'{"\udc00": 1}', b'"\xed\xa0\x80"', b'"\xc0\x80"', b'"\x01"'),
        *(b"\xef\xbb\xbf{}", "{}".encode("utf-16"), b"{} {}", b"{}\0"),
        *(b"1e999", b"NaN", b"01", b"9" * 5000),
    ],
    ids=lambda data: repr(data[:24]),
)
def test_what_parsers_read_differently_is_refused(data):
    with pytest.raises(RefusedError) as refused:
        payloads.parse_unambiguous(data)
    assert refused.value.code in ("payload_not_json", "payload_too_deep")


@pytest.mark.parametrize(("opens", "closes"), [(b"[", b"]"), (b'{"a":', b"}")])
@pytest.mark.parametrize("innermost", [b"[]", b"{}", b'{"a": 1}'])
def test_a_payload_may_nest_100_levels(opens, closes, innermost):
    payloads.parse_json(opens * 99 + innermost + closes * 99)
    with pytest.raises(RefusedError, match="deeper"):
        payloads.parse_json(opens * 100 + innermost + closes * 100)


def test_content_ignores_key_order_and_only_a_wrappers_time():
    first, second = {"created_at": 1, "c": {"a": 1, "b": 2}}, {"c": {"b": 2, "a": 1}}
    assert content_of(first, wrapped=True) == content_of(second, wrapped=True)
    assert content_of(first, wrapped=False) != content_of(second, wrapped=False)


async def test_tenants_take_turns_and_each_keeps_its_order():
    turns = Turns()
    for tenant, count in (("flood", 1000), ("quiet", 3)):
        for number in range(count):
            turns.put(Waiting(read(OPERATOR, tenant_id=tenant, job_id=f"{tenant}{number}")))
    batch = await turns.take(5)
    turns.put_back(batch[-2:])
    ids = [each.candidate.fields["id"] for each in batch + await turns.take(4)]
    assert " ".join(ids) == "quiet0 quiet1 flood0 flood1 flood2 quiet2 flood1 flood2 flood3"


@pytest.mark.parametrize(
    ("waiting", "codes"),
    [
        ({"a": 100_000, "b": 99_000}, {}),
        ({"a": 125_001, "b": 50}, {"a": "quota_exceeded"}),
        ({"a": 120_000, "b": 100_000, "c": 50}, {"a": "overloaded", "b": "overloaded"}),
    ],
)
def test_only_accounts_that_fill_the_stream_are_shed(waiting, codes):
    assert {name: no.code for name, no in overload.shed(waiting, 200_000).items()} == codes


def test_a_job_that_waited_through_its_tenants_removal_is_refused():
    listeners = []
    registry = SimpleNamespace(authority=Authority(), on_change=listeners.append)
    removals, before = Removals(registry), read()
    for tenants in ({"acme": Tenant("acme", removing=True)}, {}):
        registry.authority.tenants = tenants
        listeners[0](None)
        assert removals.refusal(before).code == "forbidden"
        assert removals.refusal(read(OPERATOR)) is None
    assert removals.refusal(read()) is None


def test_a_tenant_that_fills_the_room_for_requests_leaves_some_for_others():
    room, flood, quiet = overload.Room(10), [read()] * 10, [read(OPERATOR)]
    with ExitStack() as held:
        for jobs in (flood, quiet, quiet):
            held.enter_context(room.taken(jobs))
        with pytest.raises(RefusedError, match="overloaded"):
            held.enter_context(room.taken(flood))
    room = overload.Room(10**6)
    with ExitStack() as held:
        for _ in range(overload.TENANT_REQUESTS):
            held.enter_context(room.taken(flood))
        with pytest.raises(UnavailableError):
            held.enter_context(room.taken(flood))
        held.enter_context(room.taken(quiet))
    room.check("acme", {"job.a"})
