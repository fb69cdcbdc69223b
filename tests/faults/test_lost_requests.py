"""A request that dies with the process that held it is sent again before its time is up."""

import asyncio
import logging
from contextlib import asynccontextmanager, suppress

import pytest

from capward.errors import UnavailableError
from capward.mesh import bus, commands, evidence, packets, subjects, submitting
from capward.mesh.link import Link, Logins


@asynccontextmanager
async def losing_the_first(servers, subject):
    """A link, and the requests that have come. All but the first are answered."""
    link = Link(Logins(servers.nats_url, servers.redis_url), "test", logging.getLogger())
    await link.open()
    requests = []

    async def answer(message):
        requests.append(message.data)
        if len(requests) > 1:
            await link.nats.publish(message.reply, packets.wrap("test", bus.call("done", None)))

    await link.nats.subscribe(subject, cb=answer)
    try:
        yield link, requests
    finally:
        await link.close()


async def test_a_client_sends_its_submission_again(plain_servers):
    async with losing_the_first(plain_servers, subjects.SUBMIT_REQUEST) as (link, requests):
        answer = await submitting.request(link, subjects.SUBMIT_REQUEST, b"jobs", 9)
    assert (answer.call.name, set(requests)) == ("done", {b"jobs"})


async def test_a_slow_mesh_is_waited_for_and_its_last_word_counts(plain_servers, monkeypatch):
    monkeypatch.setattr(submitting, "REPEAT_SECONDS", 0.1)
    link = Link(Logins(plain_servers.nats_url, plain_servers.redis_url), "test", logging.root)
    await link.open()
    requests = await link.nats.subscribe(subjects.SUBMIT_REQUEST)

    async def answer(message, word):
        await link.nats.publish(message.reply, packets.wrap("test", bus.call(word, None)))

    asking = asyncio.create_task(submitting.request(link, subjects.SUBMIT_REQUEST, b"jobs", 60))
    try:
        waiting = [await requests.next_msg(30) for _ in range(3)]
        await answer(waiting[0], "first")
        with suppress(TimeoutError):  # the repeats stop
            while True:
                waiting.append(await requests.next_msg(0.5))
        assert not asking.done()
        await answer(waiting[-1], "last")
        assert (await asking).call.name == "last"
    finally:
        await link.close()


async def test_a_service_repeats_what_holds_up_work_and_never_a_write(plain_servers):
    async def ask(command, seconds):
        subject = subjects.command(command.service, type(command).__name__)
        async with losing_the_first(plain_servers, subject) as (link, requests):
            own = bus.Bus(link.nats, "test")
            await own.open()
            await own.ask(command, seconds)
            return len(requests)

    reports = asyncio.create_task(ask(commands.ApplyReports([]), bus.REQUEST_SECONDS))
    with pytest.raises(UnavailableError):
        await ask(commands.DeleteTopic("job.any", actor="test"), bus.FIRST_TRY_SECONDS + 0.3)
    assert await reports == 2


async def test_evidence_that_a_cluster_drops_is_sent_again_under_the_same_id(plain_servers):
    link = Link(Logins(plain_servers.nats_url, plain_servers.redis_url), "test", logging.root)
    await link.open()
    own, ids = bus.Bus(link.nats, "test"), []

    async def store_the_second(message):
        ids.append(message.headers["Nats-Msg-Id"])
        if len(ids) > 1:
            await link.nats.publish(message.reply, b"{}")

    try:
        await own.open()
        await link.nats.subscribe(subjects.EVIDENCE, cb=store_the_second)
        await evidence.append(own, [evidence.record(evidence.Kind.JOB_DISPATCH, "now")], "batch")
    finally:
        await link.close()
    assert set(ids) == {"batch.0"}
