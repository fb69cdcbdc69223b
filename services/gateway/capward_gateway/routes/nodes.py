"""Nodes' declarations. Their text may hold secrets, so only admins read it."""

import msgspec

from capward.errors import Code, RefusedError
from capward.mesh.edge import nodes
from capward.mesh.edge.nodes import Address, NodeStatus
from capward.mesh.policy.records import Pushed
from capward_gateway.access import ADMINS, VIEWERS
from capward_gateway.routing import LARGE_SECONDS, Call, Routes

routes = Routes()


class NodeList(msgspec.Struct, frozen=True):
    items: list[NodeStatus]


@routes.add("GET", "/nodes", VIEWERS)
async def list_nodes(call: Call) -> NodeList:
    """List the nodes that have a declaration, and how each fared."""
    return NodeList(await call.ask(nodes.ListDeclared()))


@routes.add("GET", "/node-key", VIEWERS)
async def get_node_key(call: Call) -> bytes:
    """Read the public key that link agents pin, as PEM."""
    return (await call.ask(nodes.ReadDeclaringKey())).encode()


@routes.add("GET", "/nodes/{node:str}", ADMINS, 404)
async def get_declaration(call: Call, node: str) -> bytes:
    """Read a node's declaration, as it was pushed."""
    return (await call.ask(nodes.ReadDeclaration(node), LARGE_SECONDS)).text.encode()


@routes.add("PUT", "/nodes/{node:str}", ADMINS, 409, body_bytes=nodes.DECLARATION_BYTES)
async def push_declaration(call: Call, node: str, body: Address) -> Pushed:
    """Sign and store a node's declaration. A changed one needs a higher serial."""
    try:
        text = call.data.decode()
    except UnicodeError:
        raise RefusedError(Code.INVALID_REQUEST, "the body is not UTF-8 text") from None
    return await call.ask(nodes.PushDeclaration(node, text, actor=call.actor), LARGE_SECONDS)


@routes.add("DELETE", "/nodes/{node:str}", ADMINS, 404)
async def remove_declaration(call: Call, node: str) -> None:
    """Forget a node's declaration. The node keeps what it has."""
    await call.ask(nodes.RemoveDeclaration(node, actor=call.actor))
