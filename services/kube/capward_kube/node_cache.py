"""Each Node's UID and boot id, kept by a watch, since the scheduler sends only names.

The cache may be out of date. Only the filter uses it; a binding reads its Node again.
"""

from capward.mesh.edge.placement import Candidate
from capward_kube.cluster import Cluster


class NodeCache:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._version = ""
        self.known: dict[str, Candidate] = {}

    async def load(self) -> None:
        nodes, self._version = await self._cluster.nodes()
        self.known = {each.node: each for each in nodes}

    async def watch(self) -> None:
        """Apply changes until the watch ends. After a failure, the next call reloads all Nodes."""
        if not self._version:
            await self.load()
        version, self._version = self._version, ""
        self._version = await self._cluster.watch_nodes(version, self._apply)

    def _apply(self, change: str, node: Candidate) -> None:
        if change == "DELETED":
            self.known.pop(node.node, None)
        else:
            self.known[node.node] = node
