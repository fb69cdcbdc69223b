"""Placement: policies, node evidence, and the evaluator's decisions."""

from typing import Annotated, Final, Literal

import msgspec

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.api.registry import PatchConfig
from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.base.units import KIB, MIB
from capward.mesh.edge import placement
from capward.mesh.edge.placement import (
    Binding,
    Candidate,
    Decision,
    Detail,
    NodeEvidence,
    NodeView,
    Why,
)
from capward.mesh.policy.authority import DEFAULT, PLACEMENT
from capward.mesh.policy.records import Placement, PlacementMode, Policy, Profile
from capward.mesh.protocol.limits import ID_CHARS
from capward.mesh.transport import evidence
from capward_gateway.access import ADMINS, VIEWERS, Roles
from capward_gateway.routing import Call, Routes

PLACERS: Final[Roles] = ("admin", "placer")
READERS: Final[Roles] = (*VIEWERS, "placer")
DECIDE_SECONDS: Final = 3.0

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=ID_CHARS)]

routes = Routes()


class Question(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`policy` is a name or a whole policy. Without `evidence`, what `node` reported is judged."""

    policy: str | Policy
    evidence: NodeEvidence | None = None
    node: Detail = ""
    node_uid: Detail = ""
    incarnation: Detail = ""


class Filter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """With `mode`, the caller says that it enforces, whatever the mesh's mode."""

    policy: Name
    nodes: Annotated[list[Candidate], msgspec.Meta(max_length=placement.FILTER_NODES)]
    mode: Literal["enforce"] | None = None


class Decisions(msgspec.Struct, frozen=True):
    items: list[Decision]


class BindingBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    policy: Name
    node: Name
    node_uid: Name
    namespace: Name
    pod: Name
    pod_uid: Name
    incarnation: Detail = ""


class BindingOutcome(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    result: Literal["bound", "failed", "unknown"]
    code: Detail = ""


class Policies(msgspec.Struct, frozen=True):
    items: list[Policy]


class SettingsBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    mode: PlacementMode | None = None
    profile: Profile | None = None


class Nodes(msgspec.Struct, frozen=True):
    mode: PlacementMode
    profile: Profile
    items: list[NodeView]


def _unanswered(call: Call, policy: str, node: str, enforced: bool, error: Exception) -> Decision:
    settings = call.gateway.registry.authority.placement
    if enforced:
        settings = msgspec.structs.replace(settings, mode="enforce")
    return placement.undecided(settings, policy, node, Why.EVALUATOR_UNAVAILABLE, str(error))


@routes.add("POST", "/placement/evaluate", PLACERS, 404, body_bytes=512 * KIB)
async def evaluate(call: Call, body: Question) -> Decision:
    """Judge one node. Nothing is recorded, and nothing follows from it."""
    if not body.node and body.evidence is None:
        raise RefusedError(Code.INVALID_REQUEST, "name a node, or give evidence")
    node = body.node or (body.evidence.node if body.evidence else "")
    asked = Candidate(node, body.node_uid, body.incarnation)
    try:
        return await call.ask(placement.Evaluate(body.policy, asked, body.evidence), DECIDE_SECONDS)
    except UnavailableError as error:
        name = body.policy if isinstance(body.policy, str) else body.policy.name
        return _unanswered(call, name, node, False, error)


@routes.add("POST", "/placement/filter", PLACERS, 404, body_bytes=4 * MIB)
async def filter_nodes(call: Call, body: Filter) -> Decisions:
    """Judge nodes on their stored evidence, in the order given. Changed verdicts are recorded."""
    asked = placement.FilterNodes(body.policy, body.nodes, body.mode is not None)
    try:
        return Decisions(await call.ask(asked, DECIDE_SECONDS))
    except UnavailableError as error:
        return Decisions(
            [
                _unanswered(call, body.policy, each.node, asked.enforced, error)
                for each in body.nodes
            ]
        )


@routes.add("POST", "/placement/bindings", PLACERS, 404)
async def intend_binding(call: Call, body: BindingBody) -> Binding:
    """Judge one node afresh and, if it is allowed, record the intent to bind a Pod to it."""
    asked = Candidate(body.node, body.node_uid, body.incarnation)
    pod = {"namespace": body.namespace, "name": body.pod, "uid": body.pod_uid}
    intent = placement.IntendBinding(body.policy, asked, pod, call.actor)
    try:
        return await call.ask(intent, DECIDE_SECONDS)
    except UnavailableError as error:
        return Binding(_unanswered(call, body.policy, body.node, True, error))


@routes.add("POST", "/placement/bindings/{operation:str}/outcome", PLACERS)
async def end_binding(call: Call, operation: str, body: BindingOutcome) -> None:
    """Record how a binding ended."""
    outcome = evidence.record(
        evidence.Kind.BIND_OUTCOME,
        rfc3339(now_ms()),
        actor=call.actor,
        operation=operation[:ID_CHARS],
        code=body.code,
        detail={"result": body.result},
    )
    await evidence.append(call.gateway.service.bus, [outcome])


@routes.add("GET", "/placement/policies", READERS)
async def list_policies(call: Call) -> Policies:
    """List placement policies by name."""
    policies = (await call.gateway.registry.confirmed()).policies
    return Policies([policies[name] for name in sorted(policies)])


@routes.add("POST", "/placement/policies", ADMINS, 201)
async def put_policy(call: Call, body: Policy) -> Policy:
    """Compile and register a policy (201), or replace it (200)."""
    call.created = await call.ask(placement.PutPolicy(body, actor=call.actor))
    return body


@routes.add("DELETE", "/placement/policies/{name:str}", ADMINS, 404, 409)
async def delete_policy(call: Call, name: str) -> None:
    """Remove a policy that no topic names."""
    await call.ask(placement.DeletePolicy(name, actor=call.actor))


@routes.add("GET", "/placement/settings", READERS)
async def get_placement(call: Call) -> Placement:
    """Read the mesh's placement mode and profile."""
    return (await call.gateway.registry.confirmed()).placement


@routes.add("PUT", "/placement/settings", ADMINS)
async def put_placement(call: Call, body: SettingsBody) -> Placement:
    """Change the mode, the profile or both."""
    if given := {name: value for name, value in msgspec.structs.asdict(body).items() if value}:
        await call.ask(PatchConfig("system", DEFAULT, {PLACEMENT: given}, actor=call.actor))
    return await get_placement(call)


@routes.add("GET", "/placement/nodes", READERS)
async def list_placement_nodes(call: Call) -> Nodes:
    """List the nodes that have evidence, each with every policy's decision."""
    settings = await get_placement(call)
    return Nodes(settings.mode, settings.profile, await call.ask(placement.ListNodes()))


@routes.add("DELETE", "/placement/nodes/{node:str}", ADMINS, 404)
async def forget_node(call: Call, node: str) -> None:
    """Remove a node's evidence. Only a newer observation brings it back."""
    await call.ask(placement.ForgetNode(node))
