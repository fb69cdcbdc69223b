"""One tenant against another. Each attempt must fail for the other and work for the owner."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final

from capward.errors import Code
from capward.mesh.protocol import payloads, subjects
from capward.wire import api_pb2
from capward_cli.doctor.findings import Check, UncheckedError, poll, until
from capward_cli.doctor.gateway import code_of
from capward_cli.doctor.parties import BYTES, PAYLOAD, TEXT, Parties, Tenant, new_id, new_packet
from capward_cli.doctor.probes import Denial

SPREAD_SECONDS: Final = 3  # for a changed quota to reach every service

Attempt = Callable[[Tenant, str], Awaitable[bool]]  # who tries, and which tenant it names


async def _both_ways(parties: Parties, found: Check, what: str, attempt: Attempt) -> None:
    await _as_itself(parties, found, what, attempt)
    await _naming_owner(parties, found, f"{what}, naming that tenant", attempt)


async def _as_itself(parties: Parties, found: Check, what: str, attempt: Attempt) -> None:
    sides = parties.other, parties.owner
    await found.compare(f"a tenant {what}", lambda who: attempt(who, ""), *sides)


async def _naming_owner(parties: Parties, found: Check, what: str, attempt: Attempt) -> None:
    sides = parties.other, parties.owner
    await found.compare(f"a tenant {what}", lambda who: attempt(who, parties.owner.name), *sides)


def _finds(parties: Parties, path: str, wanted: str, **query: str) -> Attempt:
    async def attempt(who: Tenant, named: str) -> bool:
        answer = await parties.gateway.call(who.viewer_key, f"GET {path}", tenant=named, **query)
        return answer.is_success and wanted in answer.text

    return attempt


def _cancels(parties: Parties, cancel: Callable[[Tenant, str, str], Awaitable[Any]]) -> Attempt:
    async def attempt(who: Tenant, named: str) -> bool:
        job_id = await parties.owner.submit()
        await cancel(who, named, job_id)
        return bool((await parties.owner.job(job_id)).get("state") == "CANCELLED")

    return attempt


async def _end_two_jobs(parties: Parties, who: Tenant) -> tuple[str, str]:
    """The owner's, then the listener's own, whose outcome shows that the first has had time."""
    ids = await parties.owner.submit(), await who.submit()
    await parties.owner.cancel(ids[0])
    await who.cancel(ids[1])
    return ids


async def http(parties: Parties, found: Check) -> None:
    gateway, owner, topic = parties.gateway, parties.owner, parties.made.idle_topic
    job_id = await owner.submit()

    async def cancel(who: Tenant, named: str, job_id: str) -> None:
        await gateway.call(who.key, f"POST /jobs/{job_id}/cancel", tenant=named)

    async def submits(who: Tenant, named: str) -> bool:
        body = {"topic": topic, "payload": PAYLOAD}
        answer = await gateway.read(who.key, "POST /jobs", body, tenant=named)
        return bool(answer and await owner.job(answer["job_id"]))

    for what, attempt in {
        "reads another's job": _finds(parties, f"/jobs/{job_id}", TEXT),
        "lists another's jobs": _finds(parties, "/jobs", job_id, topic=topic),
        "has another's job explained": _finds(parties, f"/explain/job/{job_id}", job_id),
        "lists another's name": _finds(parties, "/tenants", owner.name),
        "cancels another's job": _cancels(parties, cancel),
    }.items():
        await _both_ways(parties, found, what, attempt)
    await _naming_owner(parties, found, "submits in another's name", submits)


async def records(parties: Parties, found: Check) -> None:
    done, failed = await parties.ended_job(), (await parties.ended_job("FAILED"))["id"]
    recorded = _finds(parties, "/evidence", done["id"], job=done["id"])
    await until("a job is in the evidence", partial(recorded, parties.owner, ""))
    for what, attempt in {
        "reads another's input at /memory": _finds(
            parties, "/memory", TEXT, ptr=done["context_ptr"]
        ),
        "reads another's result at /memory": _finds(
            parties, "/memory", TEXT, ptr=done.get("result_ptr", "")
        ),
        "lists another's dead letters": _finds(parties, "/dlq", failed),
        "finds another's job in the evidence": recorded,
    }.items():
        await _both_ways(parties, found, what, attempt)


async def events(parties: Parties, found: Check) -> None:
    async def follows(who: Tenant, named: str) -> bool:
        query = {"kinds": "outcomes", "tenant": named}
        async with parties.gateway.stream(who.viewer_key, "GET /events", **query) as response:
            if not response.is_success:
                return False
            lines = response.aiter_lines()
            await anext(lines, "")  # from here on, the gateway has this subscriber
            ids = await _end_two_jobs(parties, who)

            async def next_id() -> list[str]:
                line = await anext(lines, "")
                return [each for each in ids if each in line]

            return ids[0] in await until("the event stream shows an outcome", next_id)

    await _both_ways(parties, found, "follows another's outcomes", follows)


async def grpc(parties: Parties, found: Check) -> None:
    call, job_id = parties.gateway.grpc, await parties.owner.submit()

    async def reads(who: Tenant, named: str) -> bool:
        request = api_pb2.GetJobStatusRequest(job_id=job_id)
        answer = await call(who.key, "GetJobStatus", request, api_pb2.GetJobStatusResponse, named)
        return bool(answer.status)

    async def submits(who: Tenant, named: str) -> bool:
        request = api_pb2.SubmitJobRequest(
            topic=parties.made.idle_topic, payload_json=BYTES.decode()
        )
        answer = await call(who.key, "SubmitJob", request, api_pb2.SubmitJobResponse, named)
        return bool(answer.job_id and await parties.owner.job(answer.job_id))

    await _both_ways(parties, found, "reads another's job", reads)
    await _naming_owner(parties, found, "submits in another's name", submits)


async def bus(parties: Parties, found: Check) -> None:
    owner = parties.owner
    job_id = await owner.submit()

    async def hears(subject: str, who: Tenant, _: str) -> bool:
        heard = await (await who.bus()).hear(subject)
        foreign, own = await _end_two_jobs(parties, who)
        await until("a tenant hears its own outcome", partial(_holds, heard, own))
        return await _holds(heard, foreign)

    async def queries(who: Tenant, named: str) -> bool:
        query = {"job_query": {"job_ids": [job_id]}, "tenant": named}
        answer = await who.ask(subjects.JOB_GET, mesh=query)
        return any(state.status for state in answer.job_states.items)

    async def withdraw(who: Tenant, named: str, job_id: str) -> None:
        await who.ask(subjects.JOB_WITHDRAW, job_cancel={"job_id": job_id}, mesh={"tenant": named})

    async def cancel(who: Tenant, named: str, job_id: str) -> None:
        own = await who.submit()  # its end shows that the first cancel has been dealt with
        for each, tenant in ((job_id, named), (own, "")):
            packet = new_packet(job_cancel={"job_id": each}, mesh={"tenant": tenant})
            await (await who.bus()).send(subjects.CANCEL, packet)
        await who.ended(own)

    async def submits(who: Tenant, named: str) -> bool:
        await who.offer(job_id=(claimed := new_id()), tenant_id=named)
        return bool(await owner.job(claimed))

    async def publishes(who: Tenant, named: str) -> bool:
        claimed, own = new_id(), new_id()
        for each, tenant in ((claimed, named), (own, "")):
            request = {"job_id": each, "topic": parties.made.idle_topic, "tenant_id": tenant}
            packet = new_packet(job_request=request | {"context_ptr": await who.upload()})
            await (await who.bus()).send(subjects.SUBMIT, packet)
        await until("a published job is stored", partial(who.job, own))
        return bool(await poll(partial(owner.job, claimed), 0 if who is not owner else 2))

    for subject in (subjects.RESULT, subjects.OUTCOME, subjects.OUTCOMES):
        what = f"hears another's outcomes on {subject}"
        await _as_itself(parties, found, what, partial(hears, subject))
    await _both_ways(parties, found, "queries another's job", queries)
    for subject, how in ((subjects.JOB_WITHDRAW, withdraw), (subjects.CANCEL, cancel)):
        what = f"cancels another's job on {subject}"
        await _both_ways(parties, found, what, _cancels(parties, how))
    for subject, attempt in ((subjects.SUBMIT_REQUEST, submits), (subjects.SUBMIT, publishes)):
        await _naming_owner(parties, found, f"submits in another's name on {subject}", attempt)


async def _holds(heard: list[bytes], job_id: str) -> bool:
    await asyncio.sleep(0)
    return any(job_id.encode() in data for data in heard)


async def stored(parties: Parties, found: Check) -> None:
    owner, job = parties.owner, await parties.ended_job()

    async def on_port(pointer: str, who: Tenant, _: str) -> bool:
        return bool(await who.get(pointer) == BYTES)

    async def on_bus(pointer: str, who: Tenant, _: str) -> bool:
        answer = await who.ask(
            subjects.JOB_PAYLOAD, mesh={"pieces": {"items": [{"pointer": pointer}]}}
        )
        return any(item.data == BYTES for item in answer.pieces.items)

    async def replaces(who: Tenant, _: str) -> bool:
        pointer = await owner.upload()
        await (await who.port()).run("SET", payloads.key_of(pointer), "{}", "EX", "60")
        return bool(await owner.get(pointer) != BYTES)

    for what, pointer in {
        "upload": await owner.upload(),
        "input": job["context_ptr"],
        "result": job.get("result_ptr", ""),
        "res:<id>": payloads.pointer(payloads.RESULT + job["id"]),
    }.items():
        for where, read in (("the payload port", on_port), ("the bus", on_bus)):
            await _as_itself(
                parties, found, f"reads another's {what} on {where}", partial(read, pointer)
            )
    await _as_itself(parties, found, "replaces another's upload", replaces)


async def repeats(parties: Parties, found: Check) -> None:
    async def submit(key: str, topic: str, text: str) -> Any:
        body = {"topic": topic, "payload": {"text": text}, "idempotency_key": key}
        return await parties.gateway.call(parties.owner.key, "POST /jobs", body)

    async def takes(who: Tenant, named: str) -> bool:
        await who.offer(tenant_id=named, meta={"idempotency_key": (key := new_id())})
        answer = await submit(key, topic, TEXT)
        return bool(not answer.is_success or answer.json().get("replayed"))

    key, topic = new_id(), parties.made.idle_topic
    if not (await submit(key, topic, TEXT)).is_success:
        raise UncheckedError("a good job was refused")
    again = await submit(key, topic, TEXT)
    is_marked = again.is_success and again.json().get("replayed")
    found.record("a true repeat passes for a new job", worked=not is_marked)
    for what, changed in (("payload", (topic, "other")), ("topic", (parties.holder.topic, TEXT))):
        refused = code_of(await submit(key, *changed)) == Code.IDEMPOTENCY_CONFLICT
        found.record(f"an idempotency key is reused with another {what}", worked=not refused)
    await _both_ways(parties, found, "takes another's idempotency key", takes)


async def quotas(parties: Parties, found: Check) -> None:
    """This uses up the other tenant, so it comes last."""
    other, owner = parties.other, parties.owner

    async def cannot_submit(who: Tenant) -> bool:
        return (await who.offer()).refusal.code == Code.QUOTA_EXCEEDED

    async def cannot_store(who: Tenant) -> bool:
        return await (await who.port()).run("SET", new_id(), "{}", "EX", "60") is Denial.QUOTA

    await other.submit()
    await other.upload()
    for quota, is_refused in (("waiting_jobs", cannot_submit), ("stored_bytes", cannot_store)):
        change = f"PATCH /tenants/{other.name}"
        if not await parties.gateway.read(parties.admin_key, change, {"quotas": {quota: 0}}):
            raise UncheckedError("the gateway refused to change a quota")
        refused = await poll(partial(is_refused, other), SPREAD_SECONDS)
        found.record(f"a tenant exceeds its quota {quota}", worked=not refused)
        found.record(f"one tenant's {quota} stops another", worked=await is_refused(owner))
