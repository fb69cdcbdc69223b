"""Cordum's own Python client, and its gRPC calls, against the gateway."""

import base64
import importlib
import inspect
import io
import json

import grpc
import pytest
from cordum_sdk import CordumClient
from cordum_sdk._generated import models
from cordum_sdk._generated.types import File
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tests.adoption.test_packs import Folder
from tests.support.actors import unique


@pytest.fixture
def cordum(mesh):
    with CordumClient(mesh.connection.api_url, mesh.connection.api_key, tenant_id="acme") as client:
        yield client


def call(cordum, operation, *args, **options):
    """The operations that the client has only in its generated layer."""
    module = importlib.import_module(f"cordum_sdk._generated.api.{operation}")
    if "x_tenant_id" in inspect.signature(module.sync_detailed).parameters:
        options["x_tenant_id"] = "acme"
    response = module.sync_detailed(*args, client=cordum._generated_client, **options)
    assert response.status_code < 300, response.content
    return response.parsed


async def test_jobs_workers_and_credentials(scene, cordum):
    name = unique("worker")
    lists = {"allowed_pools": [scene.pool], "allowed_topics": [scene.topic]}
    body = models.CreateWorkerCredentialBody.from_dict({"worker_id": name} | lists)
    worker = await scene.worker(name, cordum.credentials.create_worker_credential(body=body).token)
    request = models.SubmitJobRequest.from_dict(
        {"prompt": "p", "topic": scene.topic, "context": {"n": 1}}
    )
    first, second = (cordum.jobs.submit_job(body=request).job_id for _ in range(2))
    assert cordum.jobs.cancel_job(second).to_dict()["state"] == "CANCELLED"
    await worker.work(output={"n": 2})
    await scene.outcome(first)
    job = cordum.jobs.get_job(first).to_dict()
    assert (job["state"], job["result"], job["tenant"]) == ("SUCCEEDED", {"n": 2}, "acme")
    assert [each.id for each in cordum.jobs.list_jobs(topic=scene.topic).items] == [second, first]
    assert name in [each.worker_id for each in cordum.workers.list_workers().items]
    assert cordum.workers.get_worker(name).pool == scene.pool
    assert [each.id for each in cordum.workers.get_worker_jobs(name).items] == [first]
    cordum.credentials.delete_worker_credential(name)
    assert all(
        each.revoked_at
        for each in cordum.credentials.list_worker_credentials().items
        if each.worker_id == name
    )


def test_topics_schemas_config_and_packs(cordum, tmp_path):
    record = models.SchemaRecord.from_dict({"id": "sdk/In", "schema": {"type": "object"}})
    call(cordum, "schemas.create_schema", body=record)
    assert call(cordum, "schemas.get_schema", "sdk/In").to_dict()["schema"] == {"type": "object"}
    assert "sdk/In" in [each.id for each in call(cordum, "schemas.list_schemas").schemas]
    body = models.CreateTopicBody.from_dict(
        {"name": "job.sdk", "pool": "sdk", "input_schema_id": "sdk/In"}
    )
    assert call(cordum, "topics.create_topic", body=body).input_schema_id == "sdk/In"
    assert "job.sdk" in [each.name for each in call(cordum, "topics.list_topics").items]
    call(cordum, "topics.delete_topic", "job.sdk")
    call(cordum, "schemas.delete_schema", "sdk/In")
    for operation, scope, scope_id in (("set", "system", "default"), ("replace", "org", "acme")):
        document = {"scope": scope, "scope_id": scope_id, "data": {"colour": scope}}
        call(cordum, f"config.{operation}_config", body=models.ConfigDocument.from_dict(document))
    assert call(cordum, "config.get_config").data["colour"] == "system"
    assert call(cordum, "config.get_effective_config", org_id="acme").data["colour"] == "org"
    pack = Folder(tmp_path)
    upload = models.InstallPackBody(File(io.BytesIO(pack.archive()), "pack.tgz"))
    upload["upgrade"] = True
    assert call(cordum, "packs.install_pack", body=upload)["worker_credential"]["token"]
    unnamed = models.InstallPackBody(File(io.BytesIO(pack.archive())))  # sent without a filename
    unnamed["inactive"] = ""
    assert call(cordum, "packs.install_pack", body=unnamed).status == "ACTIVE"
    assert call(cordum, "packs.get_pack", pack.id).status == "ACTIVE"
    call(cordum, "packs.uninstall_pack", pack.id, body=models.UninstallPackBody())
    assert [each.status for each in call(cordum, "packs.list_packs").items] == ["UNINSTALLED"]


async def test_a_worker_key_reads_payloads_and_nothing_else(scene, mesh):
    key = {"X-API-Key": scene.post("/keys", {"name": unique("pack"), "role": "worker"})["key"]}
    worker = await scene.worker()
    job_id = await scene.submit({"n": 1})
    job = await worker.take()
    await worker.finish(job, output={"n": 2})
    await scene.outcome(job_id)

    def memory(pointer):
        return mesh.http.get("/memory", params={"ptr": pointer}, headers=key)

    read = memory(job.job_request.context_ptr).json()
    assert (read["kind"], read["json"]) == ("context", {"n": 1})
    assert base64.b64decode(read["base64"]).decode() == read["text"] == '{"n": 1}'
    assert memory(scene.job(job_id)["result_ptr"]).json()["json"] == {"n": 2}
    others = (
        "redis://cfg:system:workers",
        f"redis://job:{job_id}",
        "file:///x",
        "redis://ctx:none",
    )
    assert [memory(each).status_code for each in others] == [403, 403, 400, 404]
    for path in ("/jobs", "/topics", "/workers", "/status", "/schemas"):
        assert mesh.http.get(path, headers=key).status_code == 403


def message(name, **numbers):
    """A message of Cordum's, built here from its field numbers rather than from our file."""
    file = descriptor_pb2.FileDescriptorProto(
        name="cordum.proto", package="cordum.v1", syntax="proto3"
    )
    fields = file.message_type.add(name=name).field
    for field, number in numbers.items():
        fields.add(name=field, number=number, type=9, label=3 if field == "requires" else 1)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"cordum.v1.{name}"))


async def test_grpc_submits_and_reads_jobs_with_the_same_checks(scene):
    request = message(
        "Submit", prompt=1, topic=2, priority=4, idempotency_key=9, requires=15, added=100
    )
    accepted, query = message("Accepted", job_id=1, trace_id=2), message("Query", job_id=1)
    status = message("Status", job_id=1, status=2, result_ptr=3)
    channel = scene.stack.enter_context(
        grpc.insecure_channel(scene.logins.grpc_address, [("grpc.enable_http_proxy", 0)])
    )

    def ask(method, sent, kind, key=scene.logins.api_key):
        stub = channel.unary_unary(
            f"/cordum.v1.CordumApi/{method}", type(sent).SerializeToString, kind.FromString
        )
        return stub(sent, metadata=[("x-api-key", key)], timeout=10)

    scene.flags(schema_enforcement="enforce")
    scene.put_topic(input_schema_id=scene.put_schema({"not": {"required": ["bad"]}}))
    plain = request(
        prompt="p", topic=scene.topic, priority="BATCH", idempotency_key="k", requires=["gpu"]
    )
    first = ask("SubmitJob", plain, accepted).job_id
    assert ask("SubmitJob", plain, accepted).job_id == first
    stored = scene.job(first)
    assert (stored["context"]["prompt"], stored["priority"], stored["requires"]) == (
        "p",
        "batch",
        ["gpu"],
    )
    job_id = ask("SubmitJob", request(topic=scene.topic, added='{"n": 1}'), accepted).job_id
    await (await scene.worker()).work()
    await scene.outcome(job_id)
    ended, stored = ask("GetJobStatus", query(job_id=job_id), status), scene.job(job_id)
    assert (ended.status, ended.result_ptr, stored["context"]) == (
        "SUCCEEDED",
        stored["result_ptr"],
        {"n": 1},
    )
    for arguments, code, said in (
        (
            ("SubmitJob", request(topic=scene.topic, added=json.dumps({"bad": 1})), accepted),
            "INVALID_ARGUMENT",
            "schema_validation_failed",
        ),
        (
            ("SubmitJob", request(topic=scene.topic, added='1, "topic": "x"'), accepted),
            "INVALID_ARGUMENT",
            "payload_not_json",
        ),
        (("SubmitJob", plain, accepted, "wrong"), "UNAUTHENTICATED", "unauthenticated"),
        (("GetJobStatus", query(job_id="never"), status), "NOT_FOUND", "not_found"),
    ):
        with pytest.raises(grpc.RpcError) as caught:
            ask(*arguments)
        assert (caught.value.code().name, caught.value.details().partition(":")[0]) == (code, said)
