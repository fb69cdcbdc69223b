"""The Redis server's configuration: durability, and one ACL user per service and role."""

import hashlib
from collections.abc import Mapping
from typing import Final

from capward.mesh.protocol.payloads import CONTEXT, INPUT, OUTPUT, RESULT

_SERVICE: Final = "+@all -@admin -@dangerous -@pubsub -function -script +script|load +script|exists"
_SESSION: Final = "+ping +echo +select +multi +exec +discard"
_VALUES: Final = "+get +mget +set +mset +setex +psetex"
_LIFETIMES: Final = "+expire +pexpire +persist +strlen +type +exists"


def _keys(access: str, *prefixes: str) -> str:
    return " ".join(f"%{access}~{prefix}*" for prefix in prefixes)


def _scripts_may_name(*prefixes: str) -> str:
    """Naming a key in EVAL takes full access. Each command in the script is still checked."""
    return f"({_keys('RW', *prefixes)} +eval +evalsha)"


_PAYLOADS: Final = (CONTEXT, INPUT, RESULT, OUTPUT)
_JOBS: Final = ("job:", "dispatch:", "dlq:")

RULES: Final[Mapping[str, tuple[str, ...]]] = {
    "registry": (_keys("RW", "cfg:", "schema:"), _SERVICE),
    "verifier": (_keys("RW", "verifier:"), _SERVICE),
    "validator": (
        _keys("R", CONTEXT, RESULT),
        _keys("RW", INPUT, OUTPUT),
        _SERVICE,
        _scripts_may_name(*_PAYLOADS),
    ),
    "projector": (_keys("RW", "sys:workers:"), _SERVICE),
    "dispatcher": (
        _keys("RW", *_JOBS, OUTPUT),
        _SERVICE,
        f"({_keys('RW', CONTEXT, INPUT, RESULT)} {_LIFETIMES})",
        f"({_keys('R', CONTEXT, INPUT, RESULT)} {_keys('W', OUTPUT)} +copy)",
        _scripts_may_name(*_JOBS, *_PAYLOADS),
    ),
    "evaluator": (_keys("RW", "placement:"), _SERVICE),
    "gateway": (_keys("RW", CONTEXT), _keys("R", INPUT, RESULT, OUTPUT), _SERVICE),
    "worker": (_keys("R", INPUT), _keys("W", RESULT), _SESSION, _VALUES),
    "publisher": (
        _keys("RW", CONTEXT),
        _keys("R", INPUT, RESULT, OUTPUT),
        _SESSION,
        _VALUES,
        _LIFETIMES,
        "+setnx +del +unlink +ttl +pttl",
    ),
}


DURABILITY: Final = (
    "appendonly yes",
    "appendfsync everysec",
    'save ""',
    "auto-aof-rewrite-min-size 256mb",  # a rewrite takes a core, and at 64mb runs constantly
    "maxmemory-policy noeviction",
    "databases 1",
)
# Nobody can log in as default. It keeps its rights because Redis replays transactions
# from its log as that user, and silently drops those that it may not make.
_DEFAULT: Final = "user default off resetpass resetchannels ~* +@all"
# The logins that replicas and Sentinels have on each Redis.
PEERS: Final[Mapping[str, tuple[str, ...]]] = {
    "replica": ("+psync +replconf +ping",),
    "sentinel": (
        "&__sentinel__:hello +multi +exec +slaveof +replicaof +ping +info +role",
        "+subscribe +publish +config|rewrite +client +script|kill",
    ),
}


def render(passwords: Mapping[str, str], store: str) -> str:
    """The whole file, less the address. It holds the passwords' digests only."""
    return "\n".join([f"dir {store}", *DURABILITY, _users(RULES, passwords)])


def replicated_users(passwords: Mapping[str, str]) -> str:
    return _users({**RULES, **PEERS}, passwords)


def sentinel_users(passwords: Mapping[str, str]) -> str:
    """Services and roles may ask a Sentinel where the primary is, and nothing else."""
    asking = dict.fromkeys(RULES, ("+ping +sentinel|get-master-addr-by-name",))
    return _users({**asking, "sentinel": ("allchannels +@all",)}, passwords)


def _users(rules_of: Mapping[str, tuple[str, ...]], passwords: Mapping[str, str]) -> str:
    lines = [_DEFAULT]
    for user, rules in rules_of.items():
        digest = hashlib.sha256(passwords[user].encode()).hexdigest()
        lines.append(f"user {user} on #{digest} resetchannels {' '.join(rules)}")
    return "\n".join(lines) + "\n"
