"""The mesh's signing keys. The next one is always published before it is used.

A worker that has pinned both therefore lives through a rotation unchanged.
"""

from typing import Final

from capward.mesh.policy.authority import KEYRING
from capward.mesh.protocol import signing
from capward_registry.rules.state import TRUST_KEY, Edit, Plan, State

# `registry` is no config scope, so the config routes cannot reach this key.
PRIVATE_KEY: Final = "cfg:registry:signing"


def rotate(state: State, now: str, *, only_if_missing: bool = False) -> Plan:
    ring, private = state.data(TRUST_KEY).get(KEYRING) or {}, dict(state.data(PRIVATE_KEY))
    if only_if_missing and {ring.get("current"), ring.get("next")} <= private.keys():
        return Plan([])
    public = {name: pem for name, pem in ring.get("public", {}).items() if name == ring["next"]}
    if not public.keys() <= private.keys():
        public = {}
    while len(public) < 2:
        key = signing.new_key()
        name = signing.key_id(key.public_key())
        public[name], private[name] = signing.public_pem(key.public_key()), signing.private_pem(key)
    current, following = public
    shown = {"current": current, "next": following}
    return state.plan(
        [
            Edit(TRUST_KEY, KEYRING, shown | {"public": public, "rotated_at": now}, shown),
            *(
                Edit(PRIVATE_KEY, name, pem if name in public else None)
                for name, pem in private.items()
            ),
        ]
    )


def current(state: State) -> tuple[str, str]:
    name = (state.data(TRUST_KEY).get(KEYRING) or {}).get("current", "")
    return name, state.data(PRIVATE_KEY).get(name, "")
