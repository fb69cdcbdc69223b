"""The two publishers, and the collector's client against a scripted gateway."""

import io
import json

import pytest

from capward.mesh.connect import tls
from capward_reaper import (
    AcknowledgedPublisher,
    Collector,
    ConfigurationError,
    JsonLinesPublisher,
    PublicationError,
    collector,
)
from tests.pods.control_plane import write_certificate
from tests.pods.fakes import FakePorts, pod, receipt


@pytest.fixture
def apply_through(serve, monkeypatch):
    monkeypatch.setattr(collector, "PAUSES_SECONDS", (0, 0))

    def apply(world, respond):
        gateway = serve(lambda request: respond(request.json["event"]))
        with Collector(gateway.url, "the-key") as sink:
            return world.apply(publisher=AcknowledgedPublisher(sink)), gateway

    return apply


def test_the_intent_is_flushed_before_the_delete(tmp_path):
    path, seen = tmp_path / "events", []

    class Watching(FakePorts):
        def delete(self, namespace, pod):
            seen.append(json.loads(path.read_text().splitlines()[-1])["event"])
            return super().delete(namespace, pod)

    with path.open("w") as file:
        report = Watching(pod("a"), pod("b")).apply(publisher=JsonLinesPublisher(file))
    assert seen == ["delete_intent"] * 2
    assert report.evidence_durability == "process_ordered"


def test_a_closed_stream_means_no_delete():
    stream, world = io.StringIO(), FakePorts(pod("a"))
    stream.close()
    assert "cannot be written" in world.apply(publisher=JsonLinesPublisher(stream)).failure.message
    assert world.deleted == []


def test_an_oversized_event_is_not_written():
    stream = io.StringIO()
    with pytest.raises(PublicationError, match="bytes"):
        JsonLinesPublisher(stream).publish({"event": "x" * 20_000})
    assert stream.getvalue() == ""


def test_right_receipts_make_the_evidence_durable(apply_through):
    report, gateway = apply_through(FakePorts(pod("é")), lambda event: (200, receipt(event)))
    assert (report.status, report.evidence_durability) == ("succeeded", "durable_acknowledged")
    sent = [(each.path, each.headers["X-API-Key"]) for each in gateway.requests]
    assert sent == [("/api/v1/evidence/events", "the-key")] * 4


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("operation_id", "sha256:other"),
        ("run_id", "other"),
        ("sequence", 1),
        ("sequence", "2"),
        ("sequence", 2.0),
        ("digest", "sha256:" + "0" * 64),
        ("digest", None),
        ("durability", "process_ordered"),
    ],
)
def test_a_wrong_receipt_for_an_intent_means_no_delete(apply_through, field, value):
    def respond(event):
        return 200, receipt(event) | ({field: value} if "pod" in event else {})

    report, _ = apply_through(world := FakePorts(pod("a")), respond)
    assert world.deleted == []
    assert report.evidence_status == "incomplete"
    assert f"receipt's {field}" in report.failure.message


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (None, "did not answer"),
        ((200, b"<html>"), "not as a capward gateway"),
        ((200, {}), "does not match"),
        ((429, {"code": "overloaded", "error": "the log is full"}), "the log is full"),
        ((503, {"code": "unavailable", "error": "no collector"}), "no collector"),
    ],
)
def test_a_gateway_that_stores_nothing_means_no_delete(apply_through, response, cause):
    report, _ = apply_through(world := FakePorts(pod("a")), lambda event: response)
    assert world.deleted == []
    assert cause in report.failure.message


def test_a_lost_receipt_is_asked_for_again_with_the_same_event(apply_through):
    drops = iter([True])
    report, gateway = apply_through(
        FakePorts(), lambda event: None if next(drops, False) else (200, receipt(event))
    )
    assert report.status == "succeeded"
    assert gateway.requests[0].body == gateway.requests[1].body


def test_open_intents_are_paged_and_kept_to_the_namespace(serve):
    def respond(request):
        run, cursor = ("old", None) if "cursor=next" in request.path else ("new", "next")
        detail = {"operation_id": "o", "run_id": run}
        detail["pod"] = {"name": "a", "uid": "u", "resource_version": "1"}
        items = [{"detail": detail | {"namespace": name}} for name in ("etl", "web")]
        return 200, {"items": items, "next_cursor": cursor}

    with Collector(serve(respond).url, "key") as history:
        assert [each.run_id for each in history.open_intents("etl")] == ["new", "old"]


@pytest.mark.parametrize(
    ("url", "key"), [("http://me:hunter2@127.0.0.1", "key"), ("http://127.0.0.1", "hunter2\nx")]
)
def test_errors_leave_secrets_out(url, key):
    with pytest.raises(ConfigurationError) as raised:
        Collector(url, key)
    assert "hunter2" not in str(raised.value)


def test_a_mesh_with_a_private_ca_is_found_as_by_other_commands(serve, tmp_path, monkeypatch):
    write_certificate(tmp_path, "tls")
    (tmp_path / "key").write_text("the-key\n")
    context = tls.server_context(str(tmp_path / "tls.crt"), str(tmp_path / "tls.key"))
    gateway = serve(lambda request: (200, receipt(request.json["event"])), context)
    monkeypatch.setattr(collector, "PAUSES_SECONDS", ())
    monkeypatch.setenv("CAPWARD_URL", gateway.url)
    monkeypatch.setenv("CAPWARD_API_KEY_FILE", str(tmp_path / "key"))
    with Collector.discover() as sink:
        assert (
            "not trusted"
            in FakePorts().apply(publisher=AcknowledgedPublisher(sink)).failure.message
        )
    monkeypatch.setenv("CAPWARD_TLS_CA", str(tmp_path / "tls.crt"))
    with Collector.discover() as sink:
        assert FakePorts().apply(publisher=AcknowledgedPublisher(sink)).status == "succeeded"
    assert {each.headers["X-API-Key"] for each in gateway.requests} == {"the-key"}
