"""Who a secret, a subject and a header stand for."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capward.errors import RefusedError
from capward.mesh.base.fair_share import FairShare
from capward.mesh.base.times import rfc3339
from capward.mesh.policy import api_keys, callers
from capward.mesh.policy.authority import KEYS, TENANTS, Authority, Change, hash_api_key
from capward.mesh.policy.callers import REQUEST_INFO, Caller
from capward.mesh.policy.records import ApiKey, Tenant
from capward.mesh.protocol import subjects

quick = settings(max_examples=100, derandomize=True, deadline=None)
NOW = 1_800_000_000_000
ACCOUNTS = {"a": 0, "b": 1, "": subjects.SHARED_KEYS}


def key(name, tenant, role="publisher", **fields):
    made = ApiKey(f"id-{name}", name, role, hash_api_key(name), tenant=tenant, **fields)
    return Change(KEYS, made.id, msgspec.to_builtins(made))


def tenant(name, account, **fields):
    return Change(TENANTS, name, msgspec.to_builtins(Tenant(name, account=account, **fields)))


def authority():
    keys = [key("of-a", "a", topics=("job.a",)), key("of-b", "b", "viewer"), key("of-all", "")]
    return Authority([tenant("a", 0), tenant("b", 1), *keys])


def header(name, secret=None):
    user = callers.connection_name(f"id-{name}", hash_api_key(secret or name))
    return {REQUEST_INFO: json.dumps({"acc": "any", "user": user})}


def caller(known, account, headers, subject=subjects.JOB_GET, at_ms=NOW):
    try:
        return callers.on_bus(known, subjects.of_account(subject, account), headers, "me", at_ms)
    except RefusedError as error:
        return error.code


def test_a_key_counts_only_in_its_own_account():
    found = {
        (name, owner): each
        for name in ("of-a", "of-b", "of-all")
        for owner, account in ACCOUNTS.items()
        if (each := caller(authority(), account, header(name))) != "unauthenticated"
    }
    assert found == {
        ("of-a", "a"): Caller("a", "key:of-a", ("job.a",)),
        ("of-b", "b"): Caller("b", "key:of-b", read_only=True),
        ("of-all", ""): Caller("", "key:of-all"),
    }


guesses = st.builds(
    lambda name, tag: json.dumps({"user": f"{callers.KEY_USER}id-{name} {tag}"}),
    st.sampled_from(["of-a", "of-b", "of-all"]),
    st.text("0af é", max_size=32),
)
forged = st.none() | st.dictionaries(
    st.sampled_from([REQUEST_INFO, REQUEST_INFO.lower()]),
    st.text('{}[]":,user\\\ufffd')
    | guesses
    | st.sampled_from(['{"user":"publisher"}', '{"user":1}', '{"a":' * 5000]),
)


@quick
@given(st.sampled_from(list(ACCOUNTS.values())), forged)
def test_a_request_without_its_keys_own_name_is_refused(account, headers):
    assert caller(authority(), account, headers) == "unauthenticated"


@quick
@given(forged | st.sampled_from([header("of-a"), header("of-all")]))
def test_no_header_counts_from_the_operator_or_on_a_plain_publish(headers):
    assert callers.on_bus(authority(), subjects.JOB_GET, headers, "me", NOW) == Caller("", "bus:me")
    assert caller(authority(), 0, headers, subjects.SUBMIT) == Caller("a", "tenant:a")


def test_a_reused_account_gives_nothing_of_its_earlier_holder_to_the_next():
    known = authority()
    known.apply([tenant("a", 0, removing=True)])
    assert api_keys.find(known, "of-a", NOW) is None
    assert caller(known, 0, None, subjects.SUBMIT) == "unauthenticated"
    known.apply([Change(TENANTS, "a", None), tenant("c", 0, account_since=NOW)])
    assert caller(known, 0, None, subjects.SUBMIT, NOW - 1) == "unauthenticated"
    assert caller(known, 0, header("of-a")) == "unauthenticated"
    assert caller(known, 0, None, subjects.SUBMIT).tenant == "c"


@pytest.mark.parametrize(
    ("fields", "counting"),
    [
        ({"previous_until": rfc3339(NOW + 1)}, ["new", "old"]),
        ({"previous_until": rfc3339(NOW)}, ["new"]),
        ({"previous_until": "soon"}, ["new"]),
        ({"previous_until": rfc3339(NOW + 1), "revoked_at": rfc3339(NOW)}, []),
    ],
)
def test_the_secret_before_a_rotation_counts_until_the_overlap_ends(fields, counting):
    known = Authority(
        [tenant("a", 0), key("new", "a", previous_hash=hash_api_key("old"), **fields)]
    )
    secrets = ("new", "old", "other", "")
    assert [each for each in secrets if api_keys.find_login(known, "new", each, NOW)] == counting
    named = [
        each for each in secrets[:3] if isinstance(caller(known, 0, header("new", each)), Caller)
    ]
    assert named == counting


@quick
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(-40, 80))))
def test_a_few_floods_leave_room_for_another_party(bursts):
    places, held = FairShare(64), dict.fromkeys("abc", 0)
    for party, count in bursts:
        for _ in range(min(-count, held[party])):
            places.release(party)
            held[party] -= 1
        held[party] += sum(places.take(party) for _ in range(count))
        assert held[party] <= 32
        assert places.take("quiet")
        places.release("quiet")
