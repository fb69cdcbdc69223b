"""The rules for storing placement policies. What they mean is the evaluator's concern."""

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.edge.placement import digest_of
from capward.mesh.policy.records import Policy
from capward.mesh.protocol.names import quoted
from capward_registry.rules.state import POLICIES_KEY, TOPICS_KEY, Edit, Plan, State


def put(state: State, policy: Policy) -> Plan:
    record = msgspec.json.decode(msgspec.json.encode(policy))
    edit = Edit(POLICIES_KEY, policy.name, record, {"policy_digest": digest_of(policy)})
    return state.plan([edit], policy.name not in state.data(POLICIES_KEY))


def delete(state: State, name: str) -> Plan:
    if name not in state.data(POLICIES_KEY):
        raise RefusedError(Code.NOT_FOUND, f"no placement policy is called {quoted(name)}")
    for topic, record in state.data(TOPICS_KEY).items():
        if isinstance(record, dict) and record.get("placement_policy") == name:
            raise RefusedError(
                Code.CONFLICT, f"topic {topic} names policy {name}. Change the topic first."
            )
    return Plan([Edit(POLICIES_KEY, name, None)])
