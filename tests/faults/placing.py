"""An enforced policy, with one node that it allows and one that it does not."""

import nats

from capward.mesh.base.times import now_ms, rfc3339
from capward.mesh.connect.logins import for_worker
from capward.mesh.edge.placement import NodeEvidence
from capward_cli.nodes import requests

NAME, SOURCE = "in-europe", "harness"
ALLOWED, BARRED = "eu", "us"  # each node is named for its region


async def enforce(admin, url):
    policy = {"name": NAME, "accepted_sources": [SOURCE], "max_age_seconds": 86_400}
    policy["node"] = [f"node.region == '{ALLOWED}'"]
    await admin.insist("POST", "/placement/policies", json=policy)
    await admin.insist("PUT", "/placement/settings", json={"mode": "enforce"})
    for node in (ALLOWED, BARRED):
        login = await admin.enrol("collector", [], node=node, evidence_source=SOURCE)
        said = {"incarnation": "one", "complete": True, "facts": {"region": node}}
        async with await nats.connect(url.split(","), **for_worker(url, *login)) as bus:
            await requests.report(bus, *login, NodeEvidence(observed_at=rfc3339(now_ms()), **said))
