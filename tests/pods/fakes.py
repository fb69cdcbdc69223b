"""A cluster in memory, a scripted HTTP server, and the check of events against their schema."""

import hashlib
import json
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from jsonschema import Draft202012Validator

import capward_reaper as reaper
from capward_reaper import Answer, Credentials, Durability, Outcome, Pod, Policy, schemas

NOW = datetime(2030, 1, 10, tzinfo=UTC)
TRUST = {"certificate-authority": "server.crt"}  # goes with the fixture `tls`
POLICY = Policy("etl", "app=etl")


def pod(name, hours=48, **changes):
    fields = {"namespace": "etl", "name": name, "uid": f"uid-{name}", "resource_version": "7"}
    fields |= {"labels": {"app": "etl"}, "phase": "Succeeded"}
    return Pod(**fields | {"finished_at": NOW - timedelta(hours=hours)} | changes)


@cache
def validator(name):
    return Draft202012Validator(json.loads((schemas.FOLDER / f"{name}.schema.json").read_text()))


def receipt(event):
    text = json.dumps(event, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    digest = "sha256:" + hashlib.sha256(text.encode()).hexdigest()
    copied = {name: event[name] for name in ("operation_id", "run_id", "sequence")}
    return copied | {"digest": digest, "index": 1, "durability": "durable_acknowledged"}


class FakePorts:
    """Every port at once. `steps` has the events and the deletes, in the order they happened."""

    durability = Durability.PROCESS_ORDERED
    credentials = Credentials("kubeconfig", "prod", explicit=True)

    def __init__(self, *pods, failing=(), answers=None):
        self.listed, self.failing, self.answers = list(pods), failing, answers or {}
        self.steps, self.events = [], []

    def pods(self, namespace, selector):
        return iter(self.listed)

    def find(self, namespace, name):
        return next((each for each in self.listed if each.name == name), None)

    def delete(self, namespace, pod):
        self.steps.append(("DELETE", pod.name))
        answer = self.answers.get(pod.name, Answer(Outcome.DELETED))
        if isinstance(answer, Exception):
            raise answer
        return answer

    def publish(self, event):
        if event["sequence"] in self.failing:
            raise RuntimeError("password=hunter2")
        validator("event").validate(json.loads(json.dumps(event)))
        self.events.append(event)
        self.steps.append((event["event"], event.get("pod", {}).get("name")))

    @property
    def deleted(self):
        return [name for step, name in self.steps if step == "DELETE"]

    def apply(self, policy=POLICY, **changes):
        ports = dict.fromkeys(("inventory", "deleter", "credential_source", "publisher"), self)
        return reaper.apply(policy, **ports | {"clock": lambda: NOW} | changes)


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Server(ThreadingHTTPServer):
    """`respond(request)` gives (status, JSON or bytes), or None to drop the connection."""

    def __init__(self, respond, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.requests = respond, []
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, dict(self.headers), body)
        self.server.requests.append(request)
        if (response := self.server.respond(request)) is None:
            return
        status, content = response
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


def write_kubeconfig(path, server, user=None, **cluster):
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "u", "user": user or {}}],
    }
    path.write_text(json.dumps(config))
    return path
