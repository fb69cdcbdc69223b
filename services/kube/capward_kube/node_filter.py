"""Which nodes a policy allows, and the text that tells a Pod why a node is refused."""

from collections.abc import Collection
from typing import Final

from capward.mesh.edge.placement import Candidate
from capward_kube.admission import tenant_unresolved
from capward_kube.evaluator import EvaluatorClient, NodeVerdict
from capward_kube.node_cache import NodeCache

MESSAGE_CHARACTERS: Final = 300

_NODE_UNKNOWN: Final = NodeVerdict.refused("NODE_UNKNOWN", "capward has not seen this Node yet")


def verdict_without_policy(namespace: str) -> NodeVerdict:
    refusal = tenant_unresolved(namespace)
    return NodeVerdict.refused(refusal.code, refusal.message)


def explain(verdict: NodeVerdict, *, brief: bool = False) -> str:
    if brief:
        text = " and ".join(sorted(verdict.codes))
    else:
        parts = (f"{each.code}: {each.message[:MESSAGE_CHARACTERS]}" for each in verdict.reasons)
        text = "; ".join(parts)
    return text if verdict.profile in ("", "production") else f"[{verdict.profile}] {text}"


class NodeFilter:
    def __init__(self, nodes: NodeCache, evaluator: EvaluatorClient) -> None:
        self._nodes = nodes
        self._evaluator = evaluator

    async def evaluate(
        self, namespace: str, policy: str, names: Collection[str]
    ) -> tuple[dict[str, NodeVerdict], dict[str, Candidate]]:
        """A verdict for each name, and the allowed nodes with the identity that was evaluated."""
        if not policy:
            return dict.fromkeys(names, verdict_without_policy(namespace)), {}
        known = [node for name in names if (node := self._nodes.known.get(name))]
        verdicts = dict.fromkeys(names, _NODE_UNKNOWN) | await self._evaluator.filter(policy, known)
        allowed = {
            node.node: node
            if node.incarnation
            else Candidate(node.node, node.node_uid, verdicts[node.node].incarnation)
            for node in known
            if not verdicts[node.node].reasons
        }
        return verdicts, allowed
