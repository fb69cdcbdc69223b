import json
import os
import secrets
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from capward.mesh.runtime.settings import SERVICES
from capward_cli.local import children, nats_config, plan, ports, programs, provision
from capward_cli.local.folder import Folder
from tests.support.mesh import listens, until


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """NATS and Redis with the generated configuration, and no services.

    One NATS user is added: `observer`, who may do anything in the mesh account.
    """
    folder = Folder(tmp_path_factory.mktemp("servers"))
    state = replace(folder.load(), shared_worker_login=True, tenant_accounts=2)
    chosen = ports.choose(0, None, print)
    addresses = provision.Addresses.on_loopback(chosen)
    provision.write_files(folder, state, addresses)
    config = json.loads(folder.nats_config.read_text())
    observer = {"user": "observer", "password": secrets.token_hex()}
    config["accounts"][nats_config.MESH]["users"].append(observer)
    config["authorization"]["auth_callout"]["auth_users"].append("observer")
    folder.nats_config.write_text(json.dumps(config))

    logins = provision.logins(state, chosen)
    own = {name: provision.secrets_of(name, state, addresses) for name in SERVICES}

    def urls(variable):
        return {name: values[variable] for name, values in own.items() if variable in values}

    running = list(plan.servers(folder, chosen, programs.find_servers(), os.environ))
    try:
        for server in running:
            server.start(os.getpgrp())
        until(lambda: listens(chosen.nats) and listens(chosen.redis))
        yield SimpleNamespace(
            folder=folder,
            nats=logins.nats
            | urls("CAPWARD_NATS_URL")
            | {
                "observer": f"nats://observer:{observer['password']}@{addresses.nats}",
                "nobody": f"nats://{addresses.nats}",
            },
            redis=logins.redis
            | urls("CAPWARD_REDIS_URL")
            | {"nobody": f"redis://{addresses.redis}"},
        )
    finally:
        children.stop(running, 10)
