"""Which API key a secret stands for, on every port that takes one."""

from capward.mesh.base.times import parse_rfc3339
from capward.mesh.policy.authority import Authority, hash_api_key
from capward.mesh.policy.records import ApiKey
from capward.mesh.protocol.names import nats_user


def overlap_end(key: ApiKey) -> int:
    """When the secret before the last rotation stops counting, in Unix milliseconds; or 0."""
    try:
        return parse_rfc3339(key.previous_until) if key.previous_hash else 0
    except (ValueError, OverflowError):
        return 0


def hashes_in_force(key: ApiKey, at_ms: int) -> tuple[str, ...]:
    if key.revoked_at or not key.key_hash:
        return ()
    return (key.key_hash, key.previous_hash) if at_ms < overlap_end(key) else (key.key_hash,)


def find_by_hash(authority: Authority, key_hash: str, at_ms: int) -> ApiKey | None:
    """For a connection that outlasts its login: keep the hash, and ask again."""
    key = authority.keys.get(authority.key_ids.get(key_hash, ""))
    if key is None or key_hash not in hashes_in_force(key, at_ms):
        return None
    tenant = authority.tenants.get(key.tenant)
    return None if tenant and tenant.removing else key


def find(authority: Authority, secret: str, at_ms: int) -> ApiKey | None:
    """The key for which this secret counts at that time."""
    return find_by_hash(authority, hash_api_key(secret), at_ms)


def find_login(authority: Authority, user: str, secret: str, at_ms: int) -> ApiKey | None:
    """For `name:key`, or `id:key`."""
    key = find(authority, secret, at_ms)
    return key if key and user in (key.name, nats_user(key.name), key.id) else None
