"""A restarted node of NATS 2.9 can purge more of the evidence stream than was archived."""

import json

import nats
import pytest

from capward.mesh.protocol import subjects
from capward.mesh.transport import streams
from tests.support.cluster import Cluster
from tests.support.log import grow, log_status, signed
from tests.support.mesh import eventually


@pytest.mark.slow
async def test_a_cluster_s_collector_archives_what_only_its_index_still_has(tmp_path):
    with Cluster(tmp_path) as cluster:
        grow(cluster.http, 3)
        before = signed(cluster.http)
        bus = await nats.connect(
            cluster.service_env("evidence")["CAPWARD_NATS_URL"].split(","),
            inbox_prefix=subjects.inbox_prefix("evidence"),
        )

        async def ask(verb, **request):
            subject = f"$JS.API.STREAM.{verb}.{streams.EVIDENCE.name}"
            return json.loads((await bus.request(subject, json.dumps(request).encode(), 30)).data)

        assert (await ask("PURGE", seq=5))["purged"] == 4
        await bus.close()
        await eventually(lambda: log_status(cluster.http).get("archived", 0) >= before.size, 60)
        grow(cluster.http)
        assert signed(cluster.http).size > before.size
        assert cluster.cli("evidence", "verify", tmp_path / "data" / "archive").returncode == 0
        assert "the evidence log is broken" not in cluster.logs()
