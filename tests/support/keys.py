"""API keys as they log in to NATS and to the payload port."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress
from urllib.parse import quote, urlsplit

import nats
from cap.client import submit_job
from cap.pb.cordum.agent.v1.job_pb2 import JobRequest
from redis.asyncio import Redis

from capward.mesh.protocol.packets import STATE_OF
from capward.wire.packet_pb2 import BusPacket
from tests.support.actors import unique
from tests.support.mesh import eventually


def packet(**fields):
    made = BusPacket(sender_id="test", trace_id="trace", protocol_version=1, **fields)
    made.created_at.GetCurrentTime()
    return made.SerializeToString()


class Login:
    """One connection to NATS, which notes the server's complaints."""

    def __init__(self):
        self.nats = nats.NATS()
        self.errors = []

    async def note(self, error):
        self.errors.append(str(error))

    async def settle(self):
        """Return once the server has dealt with all that we sent, and we with its answers."""
        for _ in range(2):  # a flush can overtake what is still buffered
            await self.nats.flush()
        await asyncio.sleep(0)

    async def may(self, verb, subject):
        self.errors.clear()
        await getattr(self.nats, verb)(subject)
        await self.settle()
        assert all("permissions violation" in error for error in self.errors)
        return not self.errors

    async def hear(self, *subjects):
        heard = []

        async def note(message):
            heard.append(message)

        for subject in subjects:
            await self.nats.subscribe(subject, cb=note)
        await self.settle()
        return heard

    async def ask(self, subject, headers=None, **fields):
        answer = await self.nats.request(subject, packet(**fields), 15, headers=headers)
        return BusPacket.FromString(answer.data).mesh

    async def send_raw(self, subject, head, data, reply=b"_INBOX.raw"):
        """With header bytes and a reply subject that nats-py would not send."""
        sizes = (len(head), len(head + data)) if head else (len(data),)
        line = [b"HPUB" if head else b"PUB", subject.encode(), reply, *(b"%d" % n for n in sizes)]
        await self.nats._send_command(b" ".join(line) + b"\r\n" + head + data + b"\r\n")
        await self.nats._flush_pending()


class Keys(AsyncExitStack):
    """One test's tenants, keys and connections, and a topic of its own."""

    def __init__(self, mesh):
        super().__init__()
        self.mesh, self.http = mesh, mesh.http
        self.address = urlsplit(mesh.connection.nats["publisher"].partition(",")[0])
        self.port = urlsplit(mesh.connection.redis["publisher"]).port
        self.pool = unique("pool")
        self.topic = self.post("/topics", name=f"job.{unique('test')}", pool=self.pool)["name"]

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def tenant(self, **quotas):
        return self.post("/tenants", name=unique("Tenant > *"), quotas=quotas)["name"]

    def path_of(self, tenant):
        return f"/tenants/{quote(tenant, safe='')}"

    def key(self, tenant=None, role="publisher", **more):
        """Without a tenant, for all."""
        bound = {"tenant": tenant} if tenant else {"all_tenants": True}
        return self.post("/keys", **{"name": unique(role), "role": role} | bound | more)

    def token(self, worker_id):
        allowed = {"allowed_pools": [self.pool], "allowed_topics": [self.topic]}
        return self.post("/workers/credentials", worker_id=worker_id, **allowed)["token"]

    def refusals(self, code):
        return self.http.get("/status").json()["refusals"].get(code, 0)

    async def connect(self, port=None, **login):
        made = Login()
        url = f"nats://{self.address.hostname}:{port or self.address.port}"
        options = {"error_cb": made.note, "allow_reconnect": False, "connect_timeout": 10}
        await made.nats.connect(url, **login, **options)

        async def close():
            with suppress(OSError):
                await made.nats.close()

        self.push_async_callback(close)
        return made

    async def log_in(self, key):
        return await self.connect(user=key["name"], password=key["key"])

    async def operator(self):
        return await self.connect(user=self.address.username, password=self.address.password)

    async def store(self, key):
        login = {"username": key["name"], "password": key["key"]}
        client = Redis(host=self.address.hostname, port=self.port, **login)
        return await self.enter_async_context(client)

    async def publisher(self, key):
        login = await self.log_in(key)
        heard = await login.hear("sys.job.result")
        return StockPublisher(self.topic, login, await self.store(key), heard)


class StockPublisher:
    """It does what CAP's own examples do, and nothing else."""

    def __init__(self, topic, login, store, heard):
        self.topic, self.login, self.store, self.heard = topic, login, store, heard

    async def submit(self, job_id, payload):
        await self.store.set(f"ctx:{job_id}", json.dumps(payload))
        request = JobRequest(job_id=job_id, topic=self.topic, context_ptr=f"redis://ctx:{job_id}")
        await submit_job(self.login.nats, request, "trace", "stock")

    def results(self):
        return [BusPacket.FromString(each.data).job_result for each in self.heard]

    async def outcome(self, job_id):
        """The state, and the output if there is one."""
        found = await eventually(lambda: [r for r in self.results() if r.job_id == job_id], 30)
        key = found[0].result_ptr.removeprefix("redis://")
        return STATE_OF[found[0].status], json.loads(await self.store.get(key)) if key else None
