"""Nodes' declarations. Their text may hold secrets, so only admins read it."""

import msgspec
from litestar import delete, get, put
from litestar.params import FromPath, JSONBody, RawBody

from capward.errors import Code, RefusedError
from capward.mesh.edge import nodes
from capward.mesh.edge.nodes import Address, NodeStatus
from capward.mesh.policy.records import Pushed
from capward_gateway.access import ADMINS, VIEWERS
from capward_gateway.calls import LARGE_SECONDS, Call


class NodeList(msgspec.Struct, frozen=True):
    items: list[NodeStatus]


@get("/nodes", roles=VIEWERS)
async def list_nodes(call: Call) -> NodeList:
    """List the nodes that have a declaration, and how each fared."""
    return NodeList(await call.ask(nodes.ListDeclared()))


@get("/node-key", roles=VIEWERS)
async def get_node_key(call: Call) -> bytes:
    """Read the public key that link agents pin, as PEM."""
    return (await call.ask(nodes.ReadDeclaringKey())).encode()


@get("/nodes/{node:str}", roles=ADMINS, errors=[404])
async def get_declaration(call: Call, node: FromPath[str]) -> bytes:
    """Read a node's declaration, as it was pushed."""
    return (await call.ask(nodes.ReadDeclaration(node), LARGE_SECONDS)).text.encode()


@put("/nodes/{node:str}", roles=ADMINS, errors=[409], request_max_body_size=nodes.DECLARATION_BYTES)
async def push_declaration(
    call: Call, node: FromPath[str], data: JSONBody[Address], body: RawBody
) -> Pushed:
    """Sign and store a node's declaration. A changed one needs a higher serial."""
    try:
        text = body.decode()
    except UnicodeError:
        raise RefusedError(Code.INVALID_REQUEST, "the body is not UTF-8 text") from None
    return await call.ask(nodes.PushDeclaration(node, text, actor=call.actor), LARGE_SECONDS)


@delete("/nodes/{node:str}", roles=ADMINS, errors=[404])
async def remove_declaration(call: Call, node: FromPath[str]) -> None:
    """Forget a node's declaration. The node keeps what it has."""
    await call.ask(nodes.RemoveDeclaration(node, actor=call.actor))
