"""The generated NATS configuration, on a real server."""

import json
from contextlib import AsyncExitStack

import pytest

from capward.mesh.policy import bus_rights
from capward.mesh.protocol import names, subjects
from capward.mesh.runtime.settings import SERVICES
from capward.mesh.transport import streams
from capward.mesh.transport.bus import Bus
from capward_cli.local import nats_config
from tests.support.keys import Login
from tests.support.mesh import eventually

pytestmark = pytest.mark.heavy

ROLES = ("worker", "publisher", "dashboard")
WRITE = subjects.command("registry", "IssueCredential")
CARRY_TOKENS = (subjects.HEARTBEAT, subjects.HANDSHAKE, subjects.CANCEL)
INTERNAL = (
    WRITE,
    subjects.evidence_from("dispatcher"),
    subjects.event("AuthorityAnnounced"),
    subjects.command("dispatcher", "AdmitJobs"),
    f"{subjects.inbox_prefix('gateway')}.x",
    f"$JS.API.STREAM.MSG.GET.{streams.RESULTS.name}",
    f"$JS.API.STREAM.DELETE.{streams.RESULTS.name}",
    "$SRV.STATS",
)
WORK = (subjects.worker_jobs("w1"), subjects.worker_control("w1"), "job.ocr.scan")
READS = (subjects.JOB_GET, subjects.SNAPSHOT_REQUEST)
REQUESTS = {
    subjects.SUBMIT_REQUEST: "validator",
    subjects.JOB_GET: "dispatcher",
    subjects.JOB_WITHDRAW: "dispatcher",
    subjects.JOB_PAYLOAD: "payloads",
    subjects.SNAPSHOT_REQUEST: "projector",
}


@pytest.fixture
async def login(servers):
    async with AsyncExitStack() as stack:

        async def connect(name):
            user = Login()
            await user.nats.connect(
                servers.nats[name],
                error_cb=user.note,
                allow_reconnect=False,
                inbox_prefix=subjects.inbox_prefix(name) if name in SERVICES else "_INBOX",
            )
            stack.push_async_callback(user.nats.close)
            return user

        yield connect


@pytest.mark.parametrize("role", ROLES)
async def test_roles_cannot_hand_out_work_or_speak_for_the_mesh(login, role):
    user = await login(role)
    forbidden = (*INTERNAL, *WORK, subjects.OUTCOME, subjects.SNAPSHOT, subjects.CHANGED)
    assert [subject for subject in forbidden if await user.may("publish", subject)] == []


@pytest.mark.parametrize("role", ROLES)
async def test_roles_cannot_listen_where_tokens_travel(login, role):
    user = await login(role)
    forbidden = [
        *CARRY_TOKENS,
        *INTERNAL,
        subjects.SUBMIT,
        subjects.CHILD_SUBMIT,
        ">",
        "sys.>",
        "_R_.>",
        "*.*.*",
    ]
    if role == "worker":
        forbidden += [subjects.RESULT, subjects.PROGRESS]
    assert [subject for subject in forbidden if await user.may("subscribe", subject)] == []


@pytest.mark.parametrize(
    ("subject", "allowed"),
    [
        (WRITE, {"gateway"}),
        (subjects.command("registry", "PatchConfig"), {"gateway"}),
        (subjects.command("registry", "ReadAuthority"), set(SERVICES)),
        (subjects.command("dispatcher", "AdmitJobs"), {"validator"}),
        (subjects.command("dispatcher", "ApplyReports"), {"verifier"}),
        (subjects.command("verifier", "PrimeToken"), {"registry"}),
        (subjects.event("AuthorityAnnounced"), {"registry"}),
        (subjects.event("WorkersSeen"), {"verifier"}),
        (subjects.OUTCOME, {"dispatcher"}),
        (subjects.OUTCOMES, {"dispatcher"}),
        (subjects.BARE_OUTCOMES, {"dispatcher"}),
        (subjects.of_account(subjects.OUTCOME, 1), {"dispatcher"}),
        (subjects.of_account(subjects.SUBMIT, 1), set()),
        (subjects.of_account(subjects.JOB_GET, subjects.SHARED_KEYS), set()),
        (subjects.command("verifier", "CheckWorkerLogin"), {"payloads"}),
        (subjects.command("registry", "ForgetTenant"), {"dispatcher"}),
        (subjects.command("payloads", "EraseUploads"), {"dispatcher"}),
        (subjects.worker_payload(None), {"worker"}),
        (subjects.worker_payload("w1"), set()),
        (subjects.JOB_PAYLOAD, {"publisher"}),
        (subjects.SUBMIT, {"publisher"}),
        (subjects.CANCEL, {"publisher", "worker"}),
        (subjects.RESULT, {"worker"}),
        (subjects.HEARTBEAT, {"worker"}),
        (subjects.JOB_GET, {"publisher", "dashboard"}),
        (f"$JS.API.STREAM.MSG.GET.{streams.RESULTS.name}", {"verifier"}),
        (f"$JS.API.STREAM.PURGE.{streams.EVIDENCE.name}", {"evidence"}),
    ],
)
async def test_who_may_publish(login, subject, allowed):
    users = {name: await login(name) for name in (*SERVICES, *ROLES)}
    assert {name for name, user in users.items() if await user.may("publish", subject)} == allowed


@pytest.mark.parametrize(
    ("subject", "allowed"),
    [
        (subjects.HEARTBEAT, {"verifier"}),
        (WRITE, {"registry"}),
        (f"{subjects.inbox_prefix('gateway')}.>", {"gateway"}),
        (subjects.worker_jobs("w1"), {"worker"}),
        (subjects.worker_private_jobs("w1"), set()),
        (subjects.worker_payload("w1"), {"payloads"}),
        (subjects.of_account(subjects.JOB_PAYLOAD, 1), {"payloads"}),
        (subjects.of_account(subjects.OUTCOME, 1), set()),
    ],
)
async def test_who_may_subscribe(login, subject, allowed):
    users = {name: await login(name) for name in (*SERVICES, *ROLES)}
    assert {name for name, user in users.items() if await user.may("subscribe", subject)} == allowed


@pytest.mark.parametrize("role", ["publisher", "dashboard"])
async def test_the_public_sees_outcomes_and_verified_progress_but_no_worker_packet(login, role):
    public, worker, dispatcher = await login(role), await login("worker"), await login("dispatcher")
    public_names = (subjects.RESULT, subjects.OUTCOME, subjects.PROGRESS)
    heard = [await public.hear(name) for name in public_names]
    await worker.nats.publish(subjects.RESULT, b"token")
    await worker.nats.publish(subjects.PROGRESS, b"token")
    await worker.settle()
    await dispatcher.nats.publish(subjects.OUTCOME, b"outcome")
    await dispatcher.nats.publish(subjects.VERIFIED_PROGRESS, b"progress")
    await eventually(lambda: all(heard))
    assert [[message.data for message in each] for each in heard] == [
        [b"outcome"],
        [b"outcome"],
        [b"progress"],
    ]


async def test_a_dashboard_hears_bundles_without_their_outputs(login):
    roles = ("publisher", "dashboard")
    heard = [await (await login(role)).hear(subjects.OUTCOMES) for role in roles]
    dispatcher = await login("dispatcher")
    await dispatcher.nats.publish(subjects.OUTCOMES, b"whole")
    await dispatcher.nats.publish(subjects.BARE_OUTCOMES, b"bare")
    await eventually(lambda: all(heard))
    assert [[message.data for message in each] for each in heard] == [[b"whole"], [b"bare"]]


def test_the_fixed_users_are_those_that_keys_and_workers_avoid(servers):
    config = json.loads(servers.folder.nats_config.read_text())
    fixed = config["authorization"]["auth_callout"]["auth_users"]
    assert set(fixed) == names.FIXED_USERS | {"observer"}


def test_each_account_of_the_pool_imports_only_subjects_with_its_number(servers):
    state = servers.folder.load()
    accounts = json.loads(nats_config.render(state, "store"))["accounts"]
    for number in range(state.tenant_accounts):
        account = accounts[bus_rights.tenant_account(number)]
        sources = [each.get("stream") or each["service"] for each in account["imports"]]
        assert {subjects.split_account(each["subject"])[0] for each in sources} == {number}
        assert account.keys() == {"imports", "limits"}


async def test_a_publishers_cancel_arrives_under_its_own_subject(login):
    heard = await (await login("observer")).hear(">")
    await (await login("publisher")).nats.publish(subjects.CANCEL, b"stop")
    await eventually(lambda: heard)
    assert [message.subject for message in heard] == [subjects.PUBLISHER_CANCEL]


async def test_every_page_of_a_snapshot_reaches_the_requester(login):
    projector, dashboard = await login("projector"), await login("dashboard")
    requests = await projector.hear(subjects.SNAPSHOT_REQUEST)
    pages = await dashboard.hear("_INBOX.pages")
    await dashboard.nats.publish(subjects.SNAPSHOT_REQUEST, reply="_INBOX.pages")
    await eventually(lambda: requests)
    for page in (b"1", b"2", b"3"):
        await projector.nats.publish(requests[0].reply, page)
    await eventually(lambda: len(pages) == 3)
    assert [page.data for page in pages] == [b"1", b"2", b"3"]


@pytest.mark.parametrize(
    "target",
    [
        *INTERNAL,
        *WORK,
        subjects.HEARTBEAT,
        subjects.RESULT,
        subjects.PUBLISHER_CANCEL,
        subjects.SUBMIT,
        subjects.CANCEL,
        *REQUESTS,
    ],
)
@pytest.mark.parametrize("role", ["publisher", "dashboard"])
async def test_a_public_reply_subject_reaches_nothing_private(login, role, target):
    observer, asker = await login("observer"), await login(role)
    heard = await observer.hear(">")
    for subject in REQUESTS if role == "publisher" else READS:
        service = await login(REQUESTS[subject])
        requests = await service.hear(subject)
        await asker.nats.publish(subject, b"request", target)
        await eventually(requests.copy)
        assert requests[0].reply.startswith("_R_.")
        await service.nats.publish(requests[0].reply, b"answer")
        await service.settle()
    await observer.settle()
    answered_on = {message.subject for message in heard if message.data == b"answer"}
    assert answered_on
    # Only a subject that the role may publish to anyway gets the answer.
    exported = {name: name for name in READS}
    if role == "publisher":
        exported |= {name: name for name in (subjects.SUBMIT, *REQUESTS)}
        exported[subjects.CANCEL] = subjects.PUBLISHER_CANCEL
    assert {name for name in answered_on if not name.startswith("_R_.")} <= {exported.get(target)}


async def test_a_stored_worker_packet_is_encrypted_and_draws_no_reply(login, servers):
    bus = Bus((await login("verifier")).nats, "verifier")
    await bus.open()
    await streams.ensure(bus, streams.HANDSHAKES)
    worker = await login("worker")
    heard = await worker.hear(subjects.worker_jobs("victim"))
    token = b"a-token-in-clear"
    await worker.nats.publish(subjects.HANDSHAKE, token, subjects.worker_jobs("victim"))

    async def stored():
        return (await streams.state_of(bus, streams.HANDSHAKES)).messages

    await eventually(stored)
    blocks = servers.folder.data("nats").rglob
    await eventually(lambda: any(block.stat().st_size for block in blocks("*.blk")))
    assert not any(token in block.read_bytes() for block in blocks("*.blk"))
    await worker.settle()
    assert heard == []
