"""Signing in, the page's headers, the event stream, and the manual's examples for it."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import zipfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import httpx
import pytest

from capward_cli.local.temporary import own_environment
from capward_gateway.events.broadcaster import KINDS
from capward_gateway.events.stream_limits import MAX_STREAMS
from tests.dashboard.manual import DOCS, example
from tests.support.actors import packet, unique
from tests.support.mesh import Mesh, eventually, until

SITE = "https://ops.example.com"


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("mesh"), env={"CAPWARD_CORS_ORIGINS": SITE}) as running:
        yield running


def using(token):
    return {"X-API-Key": token}


def new_key(mesh, role="viewer"):
    body = {"name": unique(role), "role": role, "all_tenants": True}
    return mesh.http.post("/keys", json=body).json()


def client_for(mesh, key=None):
    return httpx.AsyncClient(
        base_url=f"{mesh.connection.api_url}/api/v1",
        headers=using(key or mesh.connection.api_key),
        trust_env=False,
        timeout=30,
        limits=httpx.Limits(),
    )


class Heard:
    def __init__(self):
        self.events = {kind: [] for kind in KINDS}
        self.workers = {}

    async def read(self, lines):
        async for line in lines:
            if line.startswith("event: "):
                kind = line.removeprefix("event: ")
            elif line.startswith("data: "):
                self.events[kind].append(data := json.loads(line.removeprefix("data: ")))
                if kind == "workers":
                    self.workers = {} if data["full"] else self.workers
                    self.workers |= {each["worker_id"]: each for each in data["items"]}

    def items(self, kind):
        return [item for event in self.events[kind] for item in event["items"]]


@asynccontextmanager
async def following(mesh, kinds, key=None):
    async with (
        client_for(mesh, key) as client,
        client.stream("GET", f"/events?kinds={kinds}") as got,
    ):
        assert got.headers["content-type"].startswith("text/event-stream")
        heard = Heard()
        heard.task = asyncio.create_task(heard.read(got.aiter_lines()))
        try:
            yield heard
        finally:
            heard.task.cancel()


def test_the_link_of_up_gives_a_session_that_leads_to_no_lasting_secret(mesh):
    http = mesh.http
    link = until(lambda: re.search(r"(\S+)/#sign-in=(\S+)", mesh.output.read_text()))
    assert link[1] == mesh.connection.api_url
    assert http.get("/status", headers=using(link[2])).status_code == 403
    session = http.post("/sessions", headers=using(link[2])).json()
    assert (session["name"], session["role"]) == ("admin", "admin")
    headers = using(session["token"])
    assert http.get("/workers", headers=headers).status_code == 200
    assert http.put("/drains/someone", headers=headers).status_code == 204
    for route in (
        *("POST /keys", "GET /keys", "POST /workers/credentials", "GET /workers/credentials"),
        *("POST /config", "GET /config", "POST /apply", "POST /sessions", "POST /sign-in-links"),
    ):
        assert http.request(*route.split(), headers=headers).status_code == 403, route


async def test_a_viewers_session_changes_nothing_and_ends_with_its_key(mesh):
    key = new_key(mesh)
    printed = mesh.cli("dashboard", "--json", env={"CAPWARD_API_KEY": key["key"]}).stdout
    link = json.loads(printed)["url"].partition("#sign-in=")[2]
    token = mesh.http.post("/sessions", headers=using(link)).json()["token"]
    assert mesh.http.put("/drains/someone", headers=using(token)).status_code == 403
    async with following(mesh, "registry", token) as heard:
        await eventually(lambda: heard.events["registry"])
        mesh.http.delete(f"/keys/{key['id']}")
        await asyncio.wait_for(heard.task, 15)
    answer = mesh.http.get("/status", headers=using(token))
    assert answer.status_code == 401
    assert "capward dashboard" in answer.json()["error"]


def test_the_page_needs_no_key_and_may_load_only_its_own_files(mesh):
    with httpx.Client(base_url=mesh.connection.api_url, trust_env=False) as anyone:
        page = anyone.get("/")
        policy = page.headers["content-security-policy"]
        assert set(re.findall(r" ([^ ;]+)(?:;|$)", policy)) == {"'none'", "'self'", "'script'"}
        assert "default-src 'none'" in policy
        for name in re.findall(r'(?:src|href)="([^"]+)"', page.text):
            assert anyone.get(name).status_code == 200, name
        assert anyone.get("/", headers={"If-None-Match": page.headers["etag"]}).status_code == 304
        for name in ("nothing.js", "..%2Fpages.py"):
            assert anyone.get(f"/dashboard/{name}").json()["code"] == "not_found"


def test_only_the_named_site_may_call_from_a_browser(mesh):
    asking = {"Access-Control-Request-Method": "GET", "Access-Control-Request-Headers": "x-api-key"}
    for method, headers in (("OPTIONS", asking), ("GET", {})):
        named = mesh.http.request(method, "/topics", headers=headers | {"Origin": SITE})
        assert (named.is_success, named.headers["access-control-allow-origin"]) == (True, SITE)
        other = mesh.http.request(method, "/topics", headers=headers | {"Origin": f"{SITE}.test"})
        assert other.is_error
        assert "access-control-allow-origin" not in other.headers


async def test_the_stream_starts_with_the_state_and_follows_the_bus(scene, mesh):
    first = await scene.worker()
    async with following(mesh, ",".join({*KINDS} - {"usage"})) as heard:
        await eventually(lambda: first.id in heard.workers and heard.events["status"])
        assert heard.events["workers"][0]["full"]
        job_id = await scene.submit()
        await first.work()
        (outcome,) = await eventually(lambda: heard.items("outcomes"))
        wanted = {"job_id": job_id, "state": "SUCCEEDED", "worker_id": first.id, "attempts": 1}
        assert wanted.items() <= outcome.items()
        await eventually(lambda: any(p["outcomes"] and p["p50"] for p in heard.items("points")))

        scene.credential(first.id, allowed_topics=["job.other"])
        allowed = await eventually(lambda: heard.workers[first.id].get("allowed"))
        assert (allowed["pools"], allowed["topics"]) == ([scene.pool], ["job.other"])
        scene.flags(worker_attestation="enforce")
        await eventually(lambda: first.id in {each["worker_id"] for each in heard.items("refused")})
        await eventually(
            lambda: any(first.id in each["removed"] for each in heard.events["workers"])
        )
        assert len({each["revision"] for each in heard.events["registry"]}) >= 3


async def test_an_unknown_kind_and_one_viewer_too_many_are_refused(mesh):
    answer = mesh.http.get("/events?kinds=workers,jobs").json()
    assert (answer["code"], "'jobs'" in answer["error"]) == ("invalid_request", True)
    async with client_for(mesh) as client:

        async def admitted(stack):
            opened = client.stream("GET", "/events?kinds=registry")
            return (await stack.enter_async_context(opened)).status_code

        async def has_room():
            async with AsyncExitStack() as stack:
                return await admitted(stack) == 200

        async with AsyncExitStack() as stack:
            statuses = [await admitted(stack) for _ in range(MAX_STREAMS + 5)]
        assert (statuses[0], statuses[-1]) == (200, 429)
        await eventually(has_room)


async def test_a_viewer_that_stops_reading_holds_nobody_up_and_recovers(scene, mesh):
    url, key = httpx.URL(mesh.connection.api_url), mesh.connection.api_key
    slow = socket.socket()
    slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    slow.connect((url.host, url.port))
    slow.sendall(f"GET /api/v1/events?kinds=workers HTTP/1.0\r\nX-API-Key: {key}\r\n\r\n".encode())
    bus, names = await scene.connect("worker"), [unique("bulky") for _ in range(200)]
    with slow:
        async with following(mesh, "workers") as heard:
            for turn in "abcdef":  # 2 MB each, which is more than any socket holds
                for name in names:
                    beat = {"worker_id": name, "labels": {"text": turn * 10_000}}
                    await bus.publish("sys.heartbeat", packet(name, heartbeat=beat))
                await eventually(
                    lambda turn=turn: all(
                        heard.workers.get(name, {}).get("labels", {}).get("text") == turn * 10_000
                        for name in names
                    )
                )
            assert [event["full"] for event in heard.events["workers"]].count(True) == 1
        slow.settimeout(15)
        wholes = (line for line in slow.makefile("rb") if line.startswith(b'data: {"full":true'))
        next(wholes)
        assert next(wholes).count(b"f" * 10_000) == len(names)


@asynccontextmanager
async def running(command, variables):
    """The lines that a program prints, as they come."""
    process = await asyncio.create_subprocess_exec(
        *command, env=own_environment(variables), stdout=subprocess.PIPE, limit=2**24
    )

    async def prints(text):
        async with asyncio.timeout(30):
            while text not in (line := (await process.stdout.readline()).decode()):
                assert line, "the program has ended"

    try:
        yield prints
    finally:
        process.terminate()
        await process.communicate()


@pytest.mark.parametrize("page", ["dashboard.md", "bus.md"])
async def test_the_manuals_subscribers_see_a_worker_and_an_outcome(scene, mesh, page):
    role, command = {
        "dashboard.md": ("admin", ["sh", "-c", "exec " + example("dashboard.md", "curl")]),
        "bus.md": ("dashboard", [sys.executable, "-c", example("bus.md", "asyncio")]),
    }[page]
    variables = json.loads(mesh.cli("env", "--role", role, "--json").stdout)
    worker = await scene.worker()
    async with running(command, variables | {"no_proxy": "*"}) as prints:
        await prints(worker.id)
        await scene.submit()
        await prints(await worker.work())


def test_the_manuals_command_generates_code_from_the_installed_protos(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = ["sh", "-ec", example("bus.md", "protoc")]
    subprocess.run(script, cwd=tmp_path, env=own_environment({"PATH": path}), check=True)
    made = {file.name for file in (tmp_path / "capward" / "wire").iterdir()}
    assert made >= {"packet_pb2.py", "mesh_pb2.py", "cap_pb2.py"}


@pytest.mark.heavy
def test_the_wheel_has_the_page_and_the_protos(tmp_path):
    root = DOCS.parent
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=root, check=True, capture_output=True)
    page = (root / "services/gateway/capward_gateway/dashboard").iterdir()
    wanted = {f"capward_gateway/dashboard/{file.name}" for file in page}
    wanted |= {f"capward/{file.relative_to(root)}" for file in root.glob("proto/**/*.proto")}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wanted <= set(wheel.namelist())
