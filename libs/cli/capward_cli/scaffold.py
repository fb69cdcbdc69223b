"""What `capward worker new` and `worker enrol` register and write."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.connect import connection_file
from capward.mesh.protocol import documents, names
from capward_cli import files
from capward_cli.api import Api, segment
from capward_cli.exits import InputError
from capward_cli.local.folder import write_json, write_secret

NAME_CHARS: Final = 60

_WORKER: Final = '''\
"""A capward worker. Start as many copies as you like: each picks its own id."""

from pathlib import Path

import msgspec

from capward.worker import Worker

worker = Worker(env_file=Path(__file__).with_name(".env"))


class Input(msgspec.Struct):
    name: str = "world"


@worker.job("{topic}")
def greet(payload: Input) -> dict[str, str]:
    return {{"greeting": f"Hello, {{payload.name}}!"}}


if __name__ == "__main__":
    worker.run()
'''


def _server_logins(api: Api) -> dict[str, str]:
    """Known only if the mesh is the one in the local folder. Only stock SDKs use REDIS_URL."""
    try:
        local = connection_file.read(connection_file.default_directory())
    except UnavailableError:
        local = None
    if local and local.api_url == api.url:
        urls = {"NATS_URL": local.nats["worker"], "REDIS_URL": local.redis["worker"]}
        trust = {"CAPWARD_TLS_CA": local.tls_ca} if local.tls_ca else {}
        # Without the shared login, where there is one: this worker has its own.
        return {name: re.sub(r"//[^,]*@", "//", url) for name, url in urls.items()} | trust
    return {"NATS_URL": "", "REDIS_URL": ""}


def _write_settings(folder: Path, settings: dict[str, str], *secret_files: str) -> None:
    lines = (
        f"{name}={shlex.quote(value) if '#' in value else value}\n"
        for name, value in settings.items()
    )
    write_secret(folder / ".env", "".join(lines))
    ignore = folder / ".gitignore"
    listed = ignore.read_text().splitlines() if ignore.exists() else []
    ignore.write_text(
        "".join(f"{line}\n" for line in (*listed, *(f for f in secret_files if f not in listed)))
    )


def enrol(api: Api, body: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The private key is made here, and is on disk before the mesh learns of the public one."""
    from capward.mesh.connect import enrolment
    from capward.mesh.protocol import signing

    key, worker_id = signing.new_key(), body["worker_id"]
    draft, env = folder / f"{enrolment.KEY_NAME}.new", folder / ".env"
    kept = documents.load_env(env) if env.exists() else {}
    if kept.get("CAPWARD_WORKER_ID", worker_id) != worker_id:
        raise InputError(f"{env} is another worker's. Choose another folder with --out.")
    trust, logins = api.get("/trust"), _server_logins(api)
    try:
        write_secret(draft, signing.private_pem(key))
        public = {"proof_public_key": signing.public_pem(key.public_key())}
        issued = api.post("/workers/credentials", body | public)
        draft.replace(folder / enrolment.KEY_NAME)
        who = (worker_id, issued["agent_id"], issued["tenant_id"], issued["proof_key_id"])
        pins = (enrolment.KEY_NAME, trust["scheduler_id"], trust["keys"])
        write_json(
            folder / enrolment.FILE_NAME, enrolment.Enrolment(enrolment.FORMAT_VERSION, *who, *pins)
        )
        settings = {"CAPWARD_POOL": next(iter(issued["allowed_pools"]), "")} | logins | kept
        settings |= {"CAPWARD_WORKER_ID": worker_id, "CAPWARD_TRUST_FILE": enrolment.FILE_NAME}
        settings["CAPWARD_WORKER_TOKEN"] = issued["token"]
        if "@" in settings["NATS_URL"]:  # a shared login, kept from before, needs no token
            del settings["CAPWARD_WORKER_TOKEN"]
        _write_settings(folder, settings, ".env", enrolment.KEY_NAME)
    except OSError as error:
        raise InputError(f"{folder} cannot be written to: {error.strerror}") from None
    except RefusedError:
        draft.unlink()
        raise
    unset = [name for name in logins if not settings[name]]
    return {"worker_id": worker_id, "proof_key_id": who[3], "env": str(env), "unset": unset}


def create(api: Api, name: str, out: Path | None) -> dict[str, object]:
    """Nothing that exists is replaced: not a file, a topic or a token."""
    name = name.removeprefix("job.")
    topic, prefix, folder = f"job.{name}", f"{name}-*", out or Path(name)
    if not names.is_topic(topic) or len(name) > NAME_CHARS or not name[0].isalnum():
        raise InputError(
            f"{names.quoted(name)} cannot name a worker. Use up to {NAME_CHARS} letters, digits, "
            "'_', '-' and inner dots, starting with a letter or digit."
        )
    script, settings = folder / "worker.py", folder / ".env"
    if taken := next((path for path in (script, settings) if os.path.lexists(path)), None):
        raise InputError(f"{taken} exists. Choose another name, or another folder with --out.")
    if (old := api.credential(prefix)) and not old.get("revoked_at"):
        raise RefusedError(
            Code.CONFLICT, f"credential {prefix} exists. Revoke it, or choose another name."
        )
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise InputError(f"{folder} cannot be written to")
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
        wanted = {"name": topic, "pool": slug if names.is_pool(slug) else f"{slug}-pool"}
        pool = (api.find(f"/topics/{segment(topic)}") or api.post("/topics", wanted))["pool"]
        body = {"worker_id": prefix, "allowed_pools": [pool], "allowed_topics": [topic]}
        token = api.post("/workers/credentials", body)["token"]
        logins = _server_logins(api)
        own = {"CAPWARD_WORKER_ID": prefix, "CAPWARD_WORKER_TOKEN": token, "CAPWARD_POOL": pool}
        _write_settings(folder, own | logins, ".env")
        script.write_text(_WORKER.format(topic=topic))
    return {
        "topic": topic,
        "pool": pool,
        "credential": prefix,
        "worker": str(script),
        "env": str(settings),
        "unset": [key for key, value in logins.items() if not value],
    }


def next_steps(made: dict[str, object]) -> Iterator[str]:
    yield f"Registered topic {made['topic']} and credential {made['credential']}."
    yield f"Wrote {made['worker']}, and its token to {made['env']}."
    if made["unset"]:
        yield "Fill in NATS_URL and REDIS_URL there; `capward env --role worker` prints them."
    on_path = Path(shutil.which("python") or "").parent == Path(sys.executable).parent
    yield "Next:"
    yield "  " + shlex.join(["python" if on_path else sys.executable, str(made["worker"])])
    yield f"""  capward job submit {made["topic"]} '{{"name": "Ada"}}' --wait"""
