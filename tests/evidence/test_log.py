"""Exports, proofs, searches and receipts, as an auditor and a reaper use them."""

import json
import shutil
import subprocess
from base64 import b64decode
from hashlib import sha256

import nats
import pytest

from capward.mesh.log.checkpoints import CheckpointSigner
from capward.mesh.protocol import packets, subjects
from capward.wire.mesh_pb2 import EvidenceBatch, Mesh
from capward_cli import audit
from capward_cli.api import Api
from capward_cli.local.temporary import own_environment
from tests.evidence.test_merkle import root
from tests.support.log import event, grow, log_status, note_of, send, signed
from tests.support.mesh import CAPWARD, eventually, until


@pytest.fixture(scope="module")
def export(mesh, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    (folder / "earlier").write_text(note_of(mesh.http))
    grow(mesh.http, 40)
    assert mesh.cli("evidence", "export", "--out", folder / "out").returncode == 0
    return folder / "out"


def test_an_export_is_canonical_and_verifies_without_a_mesh(mesh, export):
    lines = (export / "records.jsonl").read_bytes().splitlines()
    for line in lines:
        assert json.dumps(json.loads(line), sort_keys=True, separators=(",", ":")).encode() == line
    trusted = ("--key", export / "key", "--since", export.parent / "earlier", "--json")
    done = mesh.cli("evidence", "verify", export, *trusted, env={"CAPWARD_DIR": export.parent})
    found = json.loads(done.stdout)
    assert (done.returncode, found["size"]) == (0, len(lines))
    assert b64decode(found["root"]) == root(lines)
    assert 0 < found["since"] < len(lines)
    assert mesh.cli("evidence", "export", "--out", export).returncode == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: [lines[0].replace(b"registry", b"registrx"), *lines[1:]],
        lambda lines: lines[:40] + lines[41:],
        lambda lines: [*lines[:-2], lines[-1], lines[-2]],
        lambda lines: lines[:-1],
        lambda lines: [*lines[:-1], lines[-1][:-1]],
        lambda lines: [*lines, lines[0]],
        lambda lines: [],
    ],
    ids=["edit", "removal", "reordering", "truncation", "cut line", "addition", "emptied"],
)
def test_verify_exits_1_on_any_change(mesh, export, tmp_path, change):
    records = shutil.copytree(export, tmp_path / "copy") / "records.jsonl"
    records.write_bytes(b"".join(change(records.read_bytes().splitlines(keepends=True))))
    done = mesh.cli("evidence", "verify", records.parent)
    assert (done.returncode, done.stderr.partition(":")[0]) == (1, "log_broken")


def test_a_rewritten_log_is_caught_by_the_key_or_by_an_earlier_checkpoint(mesh, export, tmp_path):
    lines = [b"{}", *(export / "records.jsonl").read_bytes().splitlines()[1:]]
    (tmp_path / "records.jsonl").write_bytes(b"\n".join([*lines, b""]))
    own = mesh.service_env("evidence")["CAPWARD_EVIDENCE_KEY"]
    for secret, check in (
        ("a forger's", ("--key", export / "key")),
        (own, ("--since", export.parent / "earlier")),
    ):
        signer = CheckpointSigner(secret)
        (tmp_path / "key").write_text(signer.key)
        (tmp_path / "checkpoint").write_text(signer.sign(len(lines), root(lines)))
        assert audit.verify(tmp_path, None, None)["size"] == len(lines)
        assert mesh.cli("evidence", "verify", tmp_path, *check).returncode == 1
    assert "forked" in mesh.cli("evidence", "prove", 0, "--since", tmp_path / "checkpoint").stderr


def test_a_kept_checkpoint_may_have_been_through_an_editor(export, tmp_path):
    kept = tmp_path / "kept"
    kept.write_text((export / "checkpoint").read_text().strip(), "utf-8-sig", newline="\r\n")
    found = audit.verify(export, None, kept)
    assert found["since"] == found["size"]


def test_every_record_can_be_proved(mesh, export):
    lines = (export / "records.jsonl").read_text().splitlines()
    with Api(mesh.connection.api_url, mesh.connection.api_key) as api:
        proofs = [audit.prove(api, at, None, export.parent / "earlier") for at in range(len(lines))]
    assert [proof["leaf"] for proof in proofs] == lines
    assert lines[3] in mesh.cli("evidence", "prove", 3).stdout
    assert "has no record" in mesh.cli("evidence", "prove", 10**9).stderr
    for path in ("inclusion?index=0&size=999999", "consistency?old=999999"):
        assert mesh.http.get(f"/evidence/proofs/{path}").status_code == 404


async def test_a_redelivered_batch_is_two_leaves_and_one_result(mesh):
    leaf = b'{"job":"twice","kind":"job.admitted","time":"2026-05-03T00:00:00.000Z","v":1}'
    data = packets.wrap("test", Mesh(evidence=EvidenceBatch(id="again", records=[leaf])))
    url, before = mesh.service_env("dispatcher")["CAPWARD_NATS_URL"], signed(mesh.http).size
    async with await nats.connect(url, inbox_prefix=subjects.inbox_prefix("dispatcher")) as bus:
        for each in (data, b"junk", data):
            await bus.request(subjects.evidence_from("dispatcher"), each)
    assert len(mesh.http.get("/evidence?job=twice").json()["items"]) == 1
    span = {"start": before, "end": signed(mesh.http).size}
    assert mesh.http.get("/evidence/leaves", params=span).content.count(leaf) == 2


async def test_incomplete_lists_a_dispatch_until_its_outcome(mesh, scene):
    def waiting():
        return [each.get("job") for each in mesh.http.get("/evidence/incomplete").json()["items"]]

    worker = await scene.worker()
    job_id = await scene.submit()
    await eventually(lambda: waiting() == [job_id])
    assert job_id in mesh.cli("evidence", "incomplete").stdout
    await eventually(lambda: worker.jobs)
    await scene.cancel(job_id)
    await eventually(lambda: waiting() == [])


def test_an_event_gets_one_receipt_and_its_intent_stays_open_until_answered(mesh):
    def waiting():
        found = mesh.http.get("/evidence/incomplete?kind=pod").json()["items"]
        return [each["detail"] for each in found]

    intent = event("delete_intent", pod={"name": "päd", "uid": "u1"}, sequence=1)
    receipt = send(mesh.http, intent).json()
    text = json.dumps(intent, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert receipt["digest"] == f"sha256:{sha256(text.encode()).hexdigest()}"
    assert (receipt["sequence"], receipt["durability"]) == (1, "durable_acknowledged")
    assert send(mesh.http, intent).json() == receipt
    send(mesh.http, intent | {"event": "delete_outcome", "run_id": "another"}).raise_for_status()
    assert waiting() == [intent]
    send(mesh.http, intent | {"event": "delete_outcome"}).raise_for_status()
    assert waiting() == []
    assert "jobs/päd" in mesh.cli("evidence", "list", "--operation", "op").stdout


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (event("delete_intent"), 400),
        (event("job.outcome"), 400),
        (event(age=1.5), 400),
        (event(more="x" * 20_000), 413),
    ],
)
def test_a_bad_event_is_refused(mesh, body, status):
    assert send(mesh.http, body).status_code == status


def test_tail_follows_what_matches(mesh):
    first, second = (event(operation_id="tailed") for _ in range(2))
    send(mesh.http, first)
    command = ["timeout", "30", CAPWARD, "evidence", "tail", "--operation", "tailed", "--json"]
    environment = own_environment({"CAPWARD_DIR": mesh.directory})
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as tail:
        try:
            assert json.loads(tail.stdout.readline())["detail"] == first
            grow(mesh.http)
            send(mesh.http, second)
            assert json.loads(tail.stdout.readline())["detail"] == second
        finally:
            tail.terminate()


def test_a_removed_tenant_leaves_a_whole_log_and_nothing_to_its_successor(mesh, tmp_path):
    http = mesh.http
    http.post("/topics", json={"name": "job.handed.on", "pool": "default"}).raise_for_status()

    def add_and_find_only_a_new_job():
        http.post("/tenants", json={"name": "acme"}).raise_for_status()
        made = (
            http.post("/keys", json={"name": f"acme-{role}", "role": role, "tenant": "acme"})
            for role in ("publisher", "viewer")
        )
        publisher, viewer = ({"X-API-Key": answer.json()["key"]} for answer in made)
        answer = http.post(
            "/jobs", json={"topic": "job.handed.on", "payload": 1}, headers=publisher
        )
        assert answer.is_success, answer.text
        records = until(lambda: http.get("/evidence", headers=viewer).json()["items"])
        job_id = answer.json()["job_id"]
        assert {(each["tenant"], each["job"]) for each in records} == {("acme", job_id)}
        return job_id

    first = add_and_find_only_a_new_job()
    (tmp_path / "before").write_text(note_of(http))
    http.delete("/tenants/acme").raise_for_status()
    until(lambda: http.get("/tenants/acme").status_code == 404, 60)
    add_and_find_only_a_new_job()
    assert http.get(f"/evidence?tenant=acme&job={first}").json()["items"]
    assert mesh.cli("evidence", "export", "--out", tmp_path / "out").returncode == 0
    assert audit.verify(tmp_path / "out", None, tmp_path / "before")["since"]
    assert log_status(http)["refused"] == 0
