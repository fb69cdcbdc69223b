"""Health ports, logs, the intake alert and the terminal view."""

import asyncio
import json
import logging
import os
import pty
import select
import signal
import subprocess
from contextlib import contextmanager

import httpx
import nats
import pytest
import structlog

from capward.mesh.base.backlog import Backlog
from capward.mesh.runtime import service_log
from capward.mesh.runtime.service import Service
from capward.mesh.runtime.settings import SERVICES, ServiceSettings
from capward.mesh.transport.bus import Bus
from capward.mesh.transport.intake import Arrival
from capward.wire.cap_pb2 import ALERT_SEVERITY_CRITICAL, ALERT_SEVERITY_WARNING
from capward.wire.packet_pb2 import BusPacket
from capward_cli.local.ports import LOOPBACK, free_port
from capward_cli.local.temporary import own_environment
from capward_gateway.app import create_app
from capward_gateway.calls import Gateway
from tests.operations.scraping import Scrape, scrape
from tests.support.actors import Scene, packet
from tests.support.mesh import CAPWARD, eventually, listens, until


def probe(port, path, method="GET"):
    try:
        return httpx.request(method, f"http://{LOOPBACK}:{port}{path}", trust_env=False)
    except httpx.TransportError:
        return httpx.Response(599)


def test_every_service_tells_liveness_readiness_and_its_own_metrics(plain_servers):
    ports = {}
    for name in reversed(SERVICES):
        if name == "registry":  # the validator is alive, and knows what it lacks
            until(lambda: probe(ports["validator"], "/healthz").is_success, 30)
            assert probe(ports["validator"], "/readyz").status_code == 503
        ports[name] = free_port([plain_servers.http_port, *ports.values()])
        plain_servers.start_service(name, {"CAPWARD_HEALTH_PORT": ports[name]}, wait=False)
    for name, port in ports.items():
        until(lambda: probe(port, "/readyz?verbose").is_success, 60)  # noqa: B023
        found = Scrape(probe(port, "/metrics"))
        assert found.sum("ready", service=name) == found.sum("ready") == 1
        assert found.sum("cpu_seconds_total") > 0
    port = ports["validator"]
    assert probe(port, "/ready").status_code == 404
    assert probe(port, "/healthz", "POST").status_code == 405
    assert probe(port, "/readyz", "HEAD").status_code == 200
    plain_servers.nats.kill()
    until(lambda: "nats" in probe(port, "/readyz").text)
    assert probe(port, "/healthz").is_success
    assert Scrape(probe(port, "/metrics")).sum("ready") == 0


async def next_alert(alerts):
    return BusPacket.FromString((await alerts.next_msg(15)).data).alert


@pytest.mark.slow
async def test_an_intake_whose_reader_is_down_raises_alerts_while_it_has_room(plain_servers):
    for name in ("evidence", "registry", "projector", "gateway"):
        plain_servers.start_service(name, wait=False)
    verifier = plain_servers.start_service("verifier")
    until(lambda: listens(plain_servers.http_port), 30)
    verifier.terminate()
    verifier.wait()
    async with await nats.connect(plain_servers.nats_url) as bus:
        jetstream, alerts = bus.jetstream(), await bus.subscribe("sys.alert")
        config = (await jetstream.stream_info("CAPWARD_RESULTS")).config
        await jetstream.update_stream(config, max_bytes=100_000)

        async def fill(count):
            for _ in range(count):
                await bus.publish("sys.job.result", bytes(9_900))

        def share():
            return scrape(plain_servers.http).sum("intake_fill_ratio", stream="results") or 0

        await fill(3)
        await eventually(lambda: share() > 0.29)
        assert not alerts.pending_msgs
        for more, severity in ((2, ALERT_SEVERITY_WARNING), (4, ALERT_SEVERITY_CRITICAL)):
            await fill(more)
            alert = await next_alert(alerts)
            while alert.severity < severity:  # a repeat of the warning
                alert = await next_alert(alerts)
            assert (alert.severity, alert.code) == (severity, "intake_filling")
            assert (alert.details["stream"], alert.details["reader"]) == ("results", "verifier")
    assert plain_servers.http.get("/status").json()["intakes"]["results"]["messages"] == 9
    plain_servers.start_service("verifier")
    await eventually(
        lambda: not plain_servers.http.get("/status").json()["intakes"]["results"]["bytes"]
    )


@pytest.mark.slow
async def test_publishers_hear_of_waiting_submissions_before_any_is_refused(new_mesh):
    mesh = new_mesh(env={"CAPWARD_MAX_INTAKE": 20, "CAPWARD_LOG_LEVEL": "debug"})
    async with Scene(mesh) as scene:
        alerts = await scene.bus.subscribe("sys.alert")
        mesh.kill("validator", signal.SIGSTOP)
        try:
            jobs = [await scene.submit() for _ in range(10)]
            alert = await next_alert(alerts)
            shown = await asyncio.to_thread(mesh.cli, "status")
        finally:
            mesh.kill("validator", signal.SIGCONT)
        assert "submissions intake is at" in alert.message
        assert "50% of its limit" in shown.stdout
        worker = await scene.worker()
        done = await worker.work()
        assert await scene.outcome(done) == ("SUCCEEDED", "")
        assert all(scene.job(job)["state"] != "DENIED" for job in jobs)
    told = [(line["level"], line["event"]) for line in lines(mesh, f"trace-{done}")]
    assert set(told) == {("debug", "job passed"), ("debug", "job ended")}


def lines(mesh, trace_id):
    """Every line of every service must be JSON."""
    texts = [(mesh.directory / "logs" / f"{name}.log").read_text() for name in SERVICES]
    found = [json.loads(line) for text in texts for line in text.splitlines()]
    assert all({"timestamp", "level", "event"} <= line.keys() for line in found)
    return [line for line in found if line.get("trace_id") == trace_id]


async def test_jobs_in_trouble_are_logged_with_their_trace_id_and_without_payloads(scene):
    worker = await scene.worker()
    refused = await scene.submit({"card": "private-4711"}, topic="job.nowhere")
    failed = await scene.submit({"card": "private-4711"})
    await worker.work(status="FAILED_FATAL")
    passed = await scene.submit()
    await worker.work()
    await scene.outcome(passed)
    (line,) = await eventually(lambda: lines(scene.mesh, f"trace-{refused}"))
    assert (line["service"], line["job_id"], line["code"]) == (
        "validator",
        refused,
        "unknown_topic",
    )
    (line,) = lines(scene.mesh, f"trace-{failed}")
    assert (line["service"], line["state"]) == ("dispatcher", "FAILED")
    assert not lines(scene.mesh, f"trace-{passed}")
    assert "private-4711" not in scene.mesh.logs()


@pytest.fixture
def configure(capsys):
    handlers, level = [*logging.root.handlers], logging.root.level
    yield lambda **names: service_log.configure(
        ServiceSettings.from_environment({f"CAPWARD_LOG_{k.upper()}": v for k, v in names.items()})
    )
    structlog.reset_defaults()
    logging.captureWarnings(capture=False)
    logging.root.handlers[:], logging.root.level = handlers, level


def test_a_flood_of_trouble_is_counted_and_not_written(configure, capsys, monkeypatch):
    configure()
    log, clock = service_log.JobLog(structlog.get_logger().bind()), [100.0]
    monkeypatch.setattr(service_log.time, "monotonic", lambda: clock[0])
    for _ in range(1000):
        log.trouble("job refused", "a", "b")
    clock[0] += 1
    log.trouble("job refused", "a", "b")
    logging.getLogger("asyncio").error("from a %s", "library")
    *written, last, foreign = map(json.loads, capsys.readouterr().err.splitlines())
    assert (len(written), last["left_out"]) == (
        service_log.TROUBLE_LINES,
        1000 - service_log.TROUBLE_LINES,
    )
    assert (foreign["logger"], foreign["event"]) == ("asyncio", "from a library")


def test_readable_lines_keep_a_submitters_text_inert(configure, capsys):
    configure(format=" TEXT ")
    service_log.JobLog(structlog.get_logger().bind()).trouble("job refused", "a\x1b[2J\nb", "t-1")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable()
    assert "trace_id=t-1" in line


async def test_a_bug_is_logged_with_the_trace_id_of_the_packet_that_met_it(configure, capsys):
    async def handle(batch):
        assert all(b"poison" not in each.data for each in batch)

    configure()
    service, backlog = Service("x", ServiceSettings(), Bus(nats.NATS(), "x")), Backlog()
    for trace_id in ("fine", "poison", "fine"):
        backlog.put(Arrival("", packet("someone", trace_id), 0))
    assert service.backlog == 0
    service.stage(backlog, handle)
    assert service.backlog == 3
    await eventually(lambda: service.refusals)
    await service.drain()
    assert json.loads(capsys.readouterr().err)["trace_id"] == "poison"
    assert service.waiting_for() == ["shutdown"]


async def test_a_bug_in_a_batch_names_some_of_its_jobs(configure, capsys):
    configure()
    service = Service("x", ServiceSettings(), Bus(nats.NATS(), "x"))
    service.report_bug("t0", *(f"t{number}" for number in range(500)))
    service.report_bug(Arrival("", b"\xff", 0))
    batch, junk = map(json.loads, capsys.readouterr().err.splitlines())
    assert batch["trace_ids"] == [f"t{number}" for number in range(20)]
    assert not {"trace_id", "trace_ids"} & junk.keys()


async def test_a_bug_in_the_gateway_is_logged_with_the_id_of_its_answer(configure, capsys):
    configure()
    service = Service("gateway", ServiceSettings(), Bus(nats.NATS(), "x"))
    broken = create_app(Gateway(service, None, None, None), frozenset())
    async with httpx.AsyncClient(transport=httpx.ASGITransport(broken)) as http:
        answer = await http.get(f"http://{LOOPBACK}/api/v1/topics")
    assert answer.json()["code"] == "internal_error"
    assert json.loads(capsys.readouterr().err)["request_id"] == answer.headers["x-request-id"]


def test_a_log_level_that_does_not_exist_stops_the_start(plain_servers):
    process = plain_servers.start_service("validator", {"CAPWARD_LOG_LEVEL": "loud"}, wait=False)
    assert process.wait(30) == 2
    assert "CAPWARD_LOG_LEVEL is not valid" in plain_servers.logs()


@contextmanager
def watching(mesh, *options, terminal):
    """Yield a function that gives all that was printed so far. Ctrl-C must end it cleanly."""
    ours, theirs = pty.openpty() if terminal else os.pipe()
    environment = own_environment({"CAPWARD_DIR": mesh.directory, "LINES": 40})
    command = [CAPWARD, "worker", "list", "--watch", *options]
    process = subprocess.Popen(
        command,
        stdout=theirs,
        stderr=theirs,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    heard = bytearray()

    def printed():
        while select.select([ours], [], [], 0)[0]:
            heard.extend(os.read(ours, 65536))
        return heard.decode()

    try:
        yield printed
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 0
        assert "Traceback" not in printed()
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.slow
async def test_the_watch_follows_the_fleet_and_outlives_the_gateway(scene):
    mesh = scene.mesh
    with (
        watching(mesh, terminal=True) as screen,
        watching(mesh, "--json", terminal=False) as piped,
    ):
        await eventually(lambda: "As of" in screen() and piped())
        worker = await scene.worker()
        await eventually(lambda: worker.id in screen() and worker.id in piped())
        documents = await eventually(lambda: piped().endswith("\n") and piped().splitlines())
        assert worker.id in [each["worker_id"] for each in json.loads(documents[-1])["items"]]
        await eventually(lambda: mesh.kill("gateway") and "STALE since" in screen(), 30)
        await eventually(lambda: screen().rfind("As of") > screen().rfind("STALE"), 30)
    mesh.wait_healthy()
