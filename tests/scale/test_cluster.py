from tests.support.actors import Scene
from tests.support.cluster import Cluster


async def test_a_job_runs_on_a_cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        async with Scene(cluster) as scene:
            worker = await scene.worker()
            job_id = await scene.submit()
            await worker.work()
            assert await scene.outcome(job_id) == ("SUCCEEDED", "")
            assert cluster.leader() in cluster.nodes
