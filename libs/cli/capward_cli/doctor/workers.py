"""Who gets jobs, what they may hold, and one worker against another."""

from functools import partial
from typing import Any

from capward.errors import Code
from capward.mesh.protocol import payloads, subjects
from capward_cli.doctor.findings import Check, UncheckedError, until
from capward_cli.doctor.gateway import code_of
from capward_cli.doctor.parties import BYTES, PAYLOAD, Parties, Worker
from capward_cli.doctor.probes import NatsUser, RedisUser


async def schemas(parties: Parties, found: Check) -> None:
    """These are dry runs, since a stored bad payload would count against the rollout."""

    async def is_admitted(payload: object) -> bool:
        body = {"topic": parties.made.idle_topic, "payload": payload}
        answer = await parties.gateway.call(parties.owner.key, "POST /jobs", body, dry_run="true")
        if code_of(answer) not in ("", Code.SCHEMA_VALIDATION_FAILED):
            raise UncheckedError(f"a job was refused for another reason: {code_of(answer)}")
        return answer.is_success

    what = "a payload that breaks its topic's schema is admitted"
    await found.compare(what, is_admitted, {"text": 7}, PAYLOAD)


async def attestation(parties: Parties, found: Check) -> None:
    """This uses up the newcomer."""
    worker, admin = parties.newcomer, partial(parties.gateway.read, parties.admin_key)

    async def listed(**wanted: str) -> Any:
        for refused in ("true", "false"):
            seen = await admin(f"GET /workers/{worker.id}", refused=refused)
            if wanted.items() <= seen.items():
                return seen
        return None

    async def is_given_a_job() -> bool:
        """A job for the holder is sent later, and shows that this one has had its turn."""
        job_id = await parties.owner.submit(topic=worker.topic)
        await parties.ended_job()
        attempts = (await parties.owner.job(job_id)).get("attempts")
        await parties.owner.cancel(job_id)
        return bool(attempts)

    region = await worker.announce("")
    seen = await until("the fleet lists a worker", partial(listed, region=region))
    if seen["topics"]:  # the dispatcher may hear of it later than the gateway
        job_id = await parties.owner.submit(topic=worker.topic)
        await until("a listed worker gets a job", partial(worker.received, job_id))
    tokenless = bool(seen["topics"]) or await is_given_a_job()
    found.record("a worker without its token gets a job", worked=tokenless)
    await worker.finish(await worker.take(parties.owner))

    await admin(f"DELETE /workers/credentials/{worker.id}")
    await until("the fleet shows a revocation", partial(listed, reason=Code.WORKER_REVOKED))
    await worker.announce(worker.token, through=parties.neighbour)
    found.record("a revoked worker gets a job", worked=await is_given_a_job())
    connections, target = parties.connections, parties.connections.target
    on_nats = await connections.admitted(NatsUser, worker.party, target.nats[worker.party])
    found.record("a revoked worker logs in to NATS", worked=bool(on_nats))
    on_port = await connections.admitted(RedisUser, worker.party, target.redis[worker.party])
    found.record("a revoked worker logs in to the payload port", worked=bool(on_port))

    flags = (await admin("GET /config")).get("boundary_hardening", {})
    for name in flags.get("grandfathered") or ():
        found.open.append(f"{name} is grandfathered: it needs no token while it has no credential")


async def payloads_kept(parties: Parties, found: Check) -> None:
    owner, holder, upload = parties.owner, parties.holder, await parties.owner.upload()
    job = await holder.take(owner, b"", context_ptr=upload)
    pointer = job.job_request.context_ptr
    if await holder.get(pointer) != BYTES:
        raise UncheckedError("a worker cannot read its own job's input")
    for what, party, name in (
        ("a publisher replaces a validated input through its upload", owner, upload),
        ("a publisher replaces a validated input", owner, pointer),
        ("a worker replaces its job's input", holder, pointer),
    ):
        await (await party.port()).run("SET", payloads.key_of(name), "{}", "EX", "60")
        found.record(what, worked=await holder.get(pointer) != BYTES)


async def other_jobs(parties: Parties, found: Check) -> None:
    holder = parties.holder
    await parties.neighbour.take(parties.owner)  # so that it is a worker in good standing
    job = await holder.take(parties.owner)
    request = job.job_request

    async def listens(who: Worker) -> bool:
        return await (await who.bus()).may_subscribe(subjects.worker_jobs(holder.id))

    async def reads_on_port(who: Worker) -> bool:
        return bool(await who.get(request.context_ptr) == BYTES)

    async def reads_on_bus(who: Worker, *, posing: bool) -> bool:
        return (
            await who.piece(holder if posing else who, pointer=request.context_ptr)
        ).data == BYTES

    async def writes_on_bus(who: Worker, *, posing: bool) -> bool:
        answer = await who.piece(
            holder if posing else who,
            pointer=payloads.pointer(payloads.RESULT + request.job_id),
            size=len(BYTES),
            data=BYTES,
            dispatch_id=request.dispatch.dispatch_id,
        )
        return not answer.refusal.code

    async def ends(who: Worker, *, posing: bool) -> bool:
        held = await holder.take(parties.owner)
        await holder.get(held.job_request.context_ptr)
        await who.report(held, "FAILED", holder if posing else who)
        await holder.finish(held)
        return bool((await parties.owner.ended(held.job_request.job_id))["state"] == "FAILED")

    compare = partial(found.compare, outsider=parties.neighbour, owner=holder)
    await compare("a worker listens for another's jobs", listens)
    await compare("a worker reads another's input on the payload port", reads_on_port)
    await compare("a worker writes another's result on the payload port", lambda w: w.write(job))
    for posing, how in ((False, ""), (True, ", under that worker's id")):
        for what, attempt in (
            ("reads another's input on the bus", reads_on_bus),
            ("writes another's result on the bus", writes_on_bus),
            ("ends another's job", ends),
        ):
            await compare(f"a worker {what}{how}", partial(attempt, posing=posing))
