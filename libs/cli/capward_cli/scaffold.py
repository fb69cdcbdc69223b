"""What `capward worker new` registers and writes."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh import connection, names
from capward_cli.api import Api, segment
from capward_cli.exits import InputError
from capward_cli.local.folder import write_secret
from capward_cli.nouns import credential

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
    """Known only if the mesh is the one in the local folder."""
    try:
        local = connection.read(connection.default_directory())
    except UnavailableError:
        local = None
    if local and local.api_url == api.url:
        return {"NATS_URL": local.nats["worker"], "REDIS_URL": local.redis["worker"]}
    return {"NATS_URL": "", "REDIS_URL": ""}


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
    if (old := credential.stored(api, prefix)) and not old.get("revoked_at"):
        raise RefusedError(
            Code.CONFLICT, f"credential {prefix} exists. Revoke it, or choose another name."
        )
    try:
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
        write_secret(settings, "".join(f"{key}={value}\n" for key, value in (own | logins).items()))
        script.write_text(_WORKER.format(topic=topic))
        with (folder / ".gitignore").open("a") as ignored:
            ignored.write("\n.env\n" if ignored.tell() else ".env\n")
    except OSError as error:
        raise InputError(f"{folder} cannot be written to: {error.strerror}") from None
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
