"""Each Node's UID and boot id, kept by a watch, since the scheduler sends only names.

This copy may lag. It steers the filter; a binding reads its Node afresh.
"""

from capward.mesh.edge.placement import Candidate
from capward_kube.cluster import Cluster


class Nodes:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._version = ""
        self.known: dict[str, Candidate] = {}

    async def read(self) -> None:
        nodes, self._version = await self._cluster.nodes()
        self.known = {node.metadata.name: node.candidate for node in nodes}

    async def follow(self) -> None:
        """Until the watch ends. After a failure, the next call reads them all again."""
        if not self._version:
            await self.read()
        version, self._version = self._version, ""
        async for change, node in self._cluster.node_changes(version):
            version = node.metadata.resource_version
            if change == "DELETED":
                self.known.pop(node.metadata.name, None)
            elif change != "BOOKMARK":
                self.known[node.metadata.name] = node.candidate
        self._version = version
