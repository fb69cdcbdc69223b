"""NATS can leave packets in a work queue for good. Its owner then reads them by sequence."""

import logging
import signal

import pytest

from capward.mesh.base.times import now_ms
from capward.mesh.connect.connection import Connection
from capward.mesh.connect.logins import Logins
from capward.mesh.protocol import subjects
from capward.mesh.transport import intake, streams
from capward.mesh.transport.bus import Bus
from tests.support.mesh import eventually


@pytest.fixture
async def bus(mesh):
    """With the validator's own login, while the validator itself reads nothing."""
    logins = mesh.service_env("validator")
    urls = Logins(logins["CAPWARD_NATS_URL"])
    connection = Connection(
        urls, "test", logging.root, inbox_prefix=subjects.inbox_prefix("validator")
    )
    await connection.open()
    own = Bus(connection.nats, "test")
    await own.open()
    yield own
    await connection.close()


async def test_packets_that_no_pull_brings_are_handled_and_leave_the_stream(
    scene, bus, monkeypatch
):
    monkeypatch.setattr(intake, "STRANDED_SECONDS", 0.1)
    reader, began = intake.Intake(bus, streams.SUBMISSIONS), now_ms()
    reader._broken = True  # so it makes no pull
    scene.mesh.kill("validator", signal.SIGSTOP)
    try:
        for data in (b"one", b"two", b"three"):
            await scene.bus.publish(subjects.SUBMIT, data)
        found = []

        async def rescued(count):
            await reader.read_stranded()
            found.extend(reader.backlog.drain())
            return len(found) >= count

        async def stored():
            return (await streams.state_of(bus, streams.SUBMISSIONS)).messages

        async def all_stored():
            return await stored() == 3

        await eventually(all_stored)
        await eventually(lambda: rescued(3))
        assert [each.data for each in found] == [b"one", b"two", b"three"]
        assert all(began <= each.at_ms <= now_ms() for each in found)
        await reader.ack(found[1:2])
        for each in found:  # the gap that this leaves is stepped over
            reader.release(each)
        await eventually(lambda: rescued(5))
        assert [each.data for each in found[3:]] == [b"one", b"three"]
        await reader.ack(found[3:])
        assert await stored() == 0
    finally:
        scene.mesh.kill("validator", signal.SIGCONT)
