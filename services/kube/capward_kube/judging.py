"""From the names of nodes to rulings, and from a ruling to the words on a Pod."""

from collections.abc import Collection
from typing import Final

from capward.mesh.edge.placement import Candidate
from capward_kube.admission import unresolved
from capward_kube.evaluator import Evaluator, Ruling
from capward_kube.nodes import NodeCache

MESSAGE_CHARACTERS: Final = 300

_UNSEEN: Final = Ruling.against("NODE_UNKNOWN", "capward has not seen this Node yet")


def without_policy(namespace: str) -> Ruling:
    refusal = unresolved(namespace)
    return Ruling.against(refusal.code, refusal.message)


def words(ruling: Ruling, *, brief: bool = False) -> str:
    if brief:
        text = " and ".join(sorted(ruling.codes))
    else:
        parts = (f"{each.code}: {each.message[:MESSAGE_CHARACTERS]}" for each in ruling.reasons)
        text = "; ".join(parts)
    return text if ruling.profile in ("", "production") else f"[{ruling.profile}] {text}"


class Judge:
    def __init__(self, nodes: NodeCache, evaluator: Evaluator) -> None:
        self._nodes = nodes
        self._evaluator = evaluator

    async def rule(
        self, namespace: str, policy: str, names: Collection[str]
    ) -> tuple[dict[str, Ruling], dict[str, Candidate]]:
        """A ruling for each name, and the allowed nodes with the identity that was judged."""
        if not policy:
            return dict.fromkeys(names, without_policy(namespace)), {}
        known = [node for name in names if (node := self._nodes.known.get(name))]
        rulings = dict.fromkeys(names, _UNSEEN) | await self._evaluator.judge(policy, known)
        allowed = {
            node.node: node
            if node.incarnation
            else Candidate(node.node, node.node_uid, rulings[node.node].incarnation)
            for node in known
            if not rulings[node.node].reasons
        }
        return rulings, allowed
