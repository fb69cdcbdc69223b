"""The mesh on three NATS nodes."""

import asyncio
import json

import nats
import pytest

from capward.mesh.transport import streams
from capward_cli import main
from capward_cli.local.ports import LOOPBACK
from tests.scale.load import STRICT, Load, assert_log_verifies
from tests.support.actors import Scene
from tests.support.cluster import SETTLE_SECONDS, Cluster
from tests.support.mesh import eventually


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), env=STRICT) as running:
        yield running


@pytest.mark.slow
def test_every_stream_and_intake_has_three_copies(cluster):
    for stream in streams.STREAMS:
        detail = cluster.stream_detail(stream)
        assert len(detail["cluster"]["replicas"]) == 2
        if stream is not streams.EVIDENCE:
            (consumer,) = detail["consumer_detail"]
            assert len(consumer["cluster"]["replicas"]) == 2


@pytest.mark.slow
def test_the_doctor_finds_only_the_shared_login_open(cluster):
    done = cluster.cli("doctor", "--dir", cluster.directory, "--json")
    left = [check for check in json.loads(done.stdout)["checks"] if check["status"] != "closed"]
    assert [(check["name"], check["unchecked"]) for check in left] == [("shared_login", [])]


@pytest.mark.slow
async def test_every_job_has_one_outcome_when_the_leader_of_the_results_is_killed(
    cluster, tmp_path
):
    async with Scene(cluster) as scene, Load(scene) as load:
        load.serve()
        await load.goes_on()
        leader = cluster.leader(streams.RESULTS)
        leader.kill()
        try:
            await load.goes_on()
            await load.assert_one_outcome_each()
        finally:
            leader.start()
            await asyncio.to_thread(cluster.wait_healthy)
    assert_log_verifies(cluster, tmp_path / "export")


@pytest.mark.slow
async def test_a_result_that_is_sent_during_an_election_is_made_up_for(cluster):
    """Nobody in this test loses a connection, so only the change of leader can tell."""
    leader = cluster.leader(streams.RESULTS)
    others = [node for node in cluster.nodes if node is not leader]
    stays = {
        "CAPWARD_NATS_URL": cluster.at_node(
            cluster.service_env("dispatcher")["CAPWARD_NATS_URL"], others[0]
        )
    }
    cluster.add("dispatcher", env=stays)
    cluster.remove("dispatcher")
    async with Scene(cluster) as scene:
        scene.logins.nats["worker"] = cluster.at_node(scene.logins.nats["worker"], others[0])
        worker = await scene.worker(
            "stays", scene.credential("stays"), {"ready_topics": [scene.topic]}
        )
        job_id = await scene.stored()
        job = await worker.take(SETTLE_SECONDS)
        leader.kill()
        try:
            await worker.finish(job)
            assert await worker.take(SETTLE_SECONDS)
            await worker.finish(worker.jobs[-1])
            await eventually(lambda: scene.job(job_id).get("state") == "SUCCEEDED", SETTLE_SECONDS)
        finally:
            leader.start()
            await asyncio.to_thread(cluster.wait_healthy)


@pytest.mark.slow
async def test_a_worker_logs_in_as_itself_on_any_node_and_is_cut_off_when_revoked(cluster):
    async with Scene(cluster) as scene:
        token = scene.credential("own")
        login = {"user": "own", "password": token, "allow_reconnect": False}
        links = [await nats.connect(f"{LOOPBACK}:{node.port}", **login) for node in cluster.nodes]
        scene.revoke("own")
        await eventually(lambda: all(link.is_closed for link in links), SETTLE_SECONDS)


def test_rendering_other_servers_over_data_is_refused(tmp_path, capsys):
    render = ["deploy", "render", "--dir", str(tmp_path)]
    assert main.run(render) == 0
    (tmp_path / "data/nats/jetstream").mkdir()
    assert main.run([*render, "--nats", "a:1,b:1,c:1"]) == 2
    assert "would not find the data" in capsys.readouterr().err


def test_three_copies_are_refused_on_a_single_server(plain_servers):
    three = {"CAPWARD_STREAM_REPLICAS": 3}
    assert plain_servers.start_service("evidence", three, wait=False).wait(60) == 2
    assert "NATS is not a cluster" in plain_servers.logs()
    plain_servers.start_service("evidence")
    assert plain_servers.start_service("evidence", three, wait=False).wait(60) == 2
    assert "CAPWARD_EVIDENCE was made with 1" in plain_servers.logs()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--nats a:1,b:1", "at least three"),
        ("--nats a:1,b:1,", "HOST:PORT"),
        ("--nats a:1,b:1,a:1", "both listen on a:1"),
        ("--nats a:1,b:1,c:65000", "--nats-routes must be"),
        ("--nats a:1,b:1,c:1 --nats-routes a:2", "one address for each"),
        ("--redis a:1,b:1", "go together"),
        ("--sentinels a:1,b:1,c:1", "go together"),
        ("--redis a:1,b:1 --sentinels a:2,b:2", "at least three"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(tmp_path, capsys, options, cause):
    assert main.run(["deploy", "render", "--dir", str(tmp_path / "mesh"), *options.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "mesh").exists()
