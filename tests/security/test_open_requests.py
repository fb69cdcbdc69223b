"""A service's open requests are shared among accounts."""

import asyncio
from collections import defaultdict
from types import SimpleNamespace

from nats.aio.msg import Msg

from capward.mesh.protocol import subjects
from capward.mesh.runtime.service import OPEN_REQUESTS, Service
from capward.mesh.runtime.settings import ServiceSettings
from capward.wire.mesh_pb2 import Mesh


async def test_an_account_that_floods_is_refused_and_the_others_are_served():
    callbacks, answers, may_answer = {}, defaultdict(list), asyncio.Event()

    async def subscribe(subject, queue, cb):
        callbacks[subject] = cb

    async def reply(subject, mesh):
        answers[subject].append(mesh.refusal.code)

    async def respond(message):
        await may_answer.wait()
        return Mesh()

    async def ask(account):
        subject = subjects.of_account(subjects.JOB_GET, account)
        await callbacks[subjects.of_account(subjects.JOB_GET, "*")](
            Msg(None, subject, str(account))
        )

    bus = SimpleNamespace(nats=SimpleNamespace(subscribe=subscribe), reply=reply)
    service = Service("dispatcher", ServiceSettings(), bus)
    await service.serve(subjects.JOB_GET, respond)
    for _ in range(OPEN_REQUESTS):
        await ask(1)
    await ask(2)
    await callbacks[subjects.JOB_GET](Msg(None, subjects.JOB_GET, "operator"))
    assert answers == {"1": ["unavailable"] * (OPEN_REQUESTS // 2)}
    may_answer.set()
    while service.backlog:
        await asyncio.sleep(0)
    await ask(1)
    assert service.backlog == 1
    assert (answers["2"], answers["operator"]) == ([""], [""])
    await asyncio.sleep(0)
