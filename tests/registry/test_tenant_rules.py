"""The rules for tenants, their accounts, their keys and the workers that serve them."""

import random

import pytest

from capward.errors import RefusedError
from capward.mesh.api.registry import IssueCredential, KeyIssued, PutTenant, RotateKey
from capward.mesh.base.times import parse_rfc3339, rfc3339
from capward.mesh.policy.api_keys import find
from capward.mesh.policy.authority import Authority
from capward.mesh.policy.records import MESH_ROLES, Quotas, WorkerCredential
from capward_registry.rules import accounts, api_keys, config, credentials, tenant_removal, tenants
from capward_registry.rules.state import KEYS_KEY, State, changes_of

HASH = "$argon2id$v=19$m=65536,t=3,p=1$c2FsdA$aGFzaA"


class Registry:
    """The rules on a state of their own, with a clock that the test sets."""

    def __init__(self, pool_size=3):
        self.state, self.authority, self.pool_size = State(), Authority(), pool_size
        self.ms, self.made = parse_rfc3339("2026-05-03T00:00:00Z"), 0

    @property
    def now(self):
        return rfc3339(self.ms)

    def store(self, edits):
        self.state = self.state.apply(edits)
        self.authority.apply(changes_of(edits))

    def run(self, rule, *arguments):
        plan = rule(self.state, *arguments)
        self.store(plan.edits)
        return plan.answer

    def put(self, name, new=False, **quotas):
        return self.run(tenants.put, PutTenant(name, quotas, new, actor="a"), self.now)

    def key(self, tenant, name="", role="publisher", topics=()):
        self.made += 1
        secret, key_id = f"secret-{self.made}", f"id{self.made}"
        issued = KeyIssued(secret, key_id, name or f"k{self.made}", role, self.now, tenant, topics)
        return self.run(api_keys.issue, issued, self.pool_size)

    def rotate(self, name, secret, overlap=0):
        return self.run(api_keys.rotate, RotateKey(name, overlap, actor="a"), secret, self.now)

    def account(self, name):
        self.put(name)
        self.key(name)
        return self.authority.tenants[name].account

    def remove(self, name):
        self.run(tenant_removal.remove, name, self.now)

    def erase(self, name):
        self.remove(name)
        self.run(tenant_removal.forget, name, self.now)

    def credential(self, worker_id, **fields):
        self.made += 1
        command = IssueCredential(worker_id, actor="a", **fields)
        self.run(credentials.issue, command, "token", f"{HASH}{self.made}", self.now)
        return self.authority.credentials[worker_id]

    def counts(self, secret):
        return find(self.authority, secret, self.ms) is not None


@pytest.fixture
def registry():
    return Registry()


def refusal(action, *arguments, **named):
    with pytest.raises(RefusedError) as caught:
        action(*arguments, **named)
    return f"{caught.value.code}: {caught.value.message}"


def test_quotas_change_one_by_one_and_none_restores_the_default(registry):
    registry.put("Acme Ltd.", waiting_jobs=5)
    assert registry.put("Acme Ltd.", connections=0).quotas == Quotas(5, connections=0)
    registry.put("Acme Ltd.", waiting_jobs=None)
    assert registry.authority.quotas_of("Acme Ltd.") == Quotas(connections=0)
    for name in ("Acme Ltd.", "default"):
        assert "exists already" in refusal(registry.put, name, new=True)


@pytest.mark.parametrize(
    ("name", "quotas", "said"),
    [
        ("a", {"jobs": 1}, "Choose from: waiting_jobs"),
        ("a", {"jobs": None}, "is not a quota"),
        ("a", {"waiting_jobs": -1}, "waiting_jobs must be from 0"),
        ("a", {"stored_bytes": 2**63}, "stored_bytes must be from 0"),
        ("", {}, "not a tenant's name"),
        ("a\tb", {}, "not a tenant's name"),
    ],
)
def test_a_bad_tenant_is_refused(registry, name, quotas, said):
    assert said in refusal(registry.put, name, **quotas)


def test_a_key_needs_its_tenant_and_default_is_always_there(registry):
    assert refusal(registry.key, "acme").startswith("not_found")
    assert "capward tenant add" in refusal(registry.key, "acme")
    registry.key("")
    assert registry.authority.tenants == {}
    registry.key("default")
    registry.key("default")
    assert [tenant.name for tenant in registry.authority.accounts.values()] == ["default"]
    assert "cannot be removed" in refusal(registry.remove, "default")


@pytest.mark.parametrize("role", MESH_ROLES)
def test_a_role_for_the_whole_mesh_cannot_be_bound(registry, role):
    assert "for all tenants" in refusal(registry.key, "default", role=role)
    assert "only a publisher" in refusal(registry.key, "", role=role, topics=("job.a",))


def test_a_keys_topics_are_checked_and_its_name_is_unique_in_the_mesh(registry):
    assert registry.key("default", "app", topics=("job.b", " job.a.>")).topics == (
        "job.a.>",
        "job.b",
    )
    for topics in (("",), ("sys.job.submit",)):
        assert refusal(registry.key, "default", topics=topics).startswith("invalid_request")
    registry.put("other")
    assert "in force" in refusal(registry.key, "other", "app")


def test_a_rotated_key_keeps_its_rights_and_the_old_secret_ends_with_the_overlap(registry):
    first = registry.key("default", "app", topics=("job.a",))
    second = registry.rotate("app", "second", overlap=60)
    assert (second.id, second.tenant, second.topics) == (first.id, "default", ("job.a",))
    assert "hash" not in str(config.read(registry.state, KEYS_KEY))
    registry.ms += 59_000
    assert [*map(registry.counts, (first.key, "second"))] == [True, True]
    registry.ms += 2_000
    assert [*map(registry.counts, (first.key, "second"))] == [False, True]
    registry.rotate(first.id, "third", overlap=60)
    registry.rotate(first.id, "fourth")
    assert [*map(registry.counts, ("second", "third", "fourth"))] == [False, False, True]
    for overlap in (-1, 1e9, float("nan")):
        assert "overlap" in refusal(registry.rotate, "app", "x", overlap)
    registry.run(api_keys.revoke, "app", registry.now)
    assert "is revoked" in refusal(registry.rotate, first.id, "x")


def test_accounts_go_unused_first_then_longest_free_and_only_after_a_rest(registry):
    assert [registry.account(name) for name in "ab"] == [0, 1]
    registry.erase("b")
    registry.ms += 1000
    registry.erase("a")
    assert registry.account("c") == 2
    assert "Try again after" in refusal(registry.account, "d")
    registry.ms += accounts.REST_MS
    assert [registry.account(name) for name in "de"] == [1, 0]
    assert "--tenant-accounts" in refusal(registry.account, "f")
    assert registry.key("d").tenant == "d"


def test_no_two_holders_of_an_account_have_a_moment_in_common():
    dice, registry, freed, reused = random.Random(1), Registry(4), {}, 0
    for _ in range(2000):
        name = dice.choice("abcdefg")
        before = registry.authority.tenants.get(name)
        registry.ms += dice.randrange(accounts.REST_MS // 4)
        try:
            dice.choice([registry.account, registry.remove, registry.erase])(name)
        except RefusedError:
            continue
        after = registry.authority.tenants.get(name)
        if before and before.account is not None and not after:
            freed[before.account] = registry.ms
        if after and after.account is not None:
            assert after.account_since <= registry.ms - accounts.SKEW_MS
            assert after.account_since > freed.get(after.account, -(10**9)) + accounts.SKEW_MS
            reused += after.account in freed
        held = [t.account for t in registry.authority.tenants.values() if t.account is not None]
        assert len(held) == len({*held} & {*range(4)})
    assert reused > 100


def test_a_later_tenant_of_the_same_name_inherits_nothing(registry):
    registry.put("acme", waiting_jobs=1)
    own, other = registry.key("acme", "app"), registry.key("default")
    registry.credential("only", tenants=("acme",))
    registry.credential("both", tenants=("acme", "default"))
    registry.remove("acme")
    assert (registry.counts(own.key), registry.counts(other.key)) == (False, True)
    for action in (registry.put, registry.key):
        assert "is being removed" in refusal(action, "acme")
    assert "is being removed" in refusal(registry.credential, "only")
    registry.erase("acme")

    assert registry.put("acme", new=True).quotas == Quotas()
    registry.run(tenant_removal.forget, "acme", registry.now)  # a late repeat
    assert registry.key("acme", "app")
    assert own.id not in registry.authority.keys
    assert registry.authority.credentials["only"].revoked_at
    assert registry.authority.credentials["both"].tenants == ("default",)


def test_no_write_opens_a_worker_to_all_tenants_without_saying_so(registry):
    def patch(**fields):
        registry.store([credentials.patched(registry.state, "w", fields, "a", registry.now)])
        return registry.authority.credentials["w"].tenants

    served = ("a a", "b b")
    assert registry.credential("w", tenants=("b b", "a a", "b b")).tenants == served
    assert registry.credential("w").tenants == served
    assert patch(allowed_pools=["ocr"]) == patch(tenants=None) == served
    registry.store(
        [credentials.for_pack(registry.state, WorkerCredential("w"), HASH, registry.now)]
    )
    assert registry.authority.credentials["w"].tenants == served
    assert "not a tenant's name" in refusal(registry.credential, "w", tenants=("",))
    assert patch(tenants=[]) == ()
    assert registry.credential("w", tenants=served).tenants == served
    assert registry.credential("w", tenants=()).tenants == ()
