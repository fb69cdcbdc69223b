import subprocess

import pytest

from capward_cli.local import programs
from capward_cli.local.ports import LOOPBACK, free_port
from tests.lifecycle.driver import Driver
from tests.support.mesh import listens, until


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    port = free_port()
    command = [programs.find_servers()["redis"], "--bind", LOOPBACK, "--port", str(port)]
    folder = tmp_path_factory.mktemp("redis")
    with subprocess.Popen(
        [*command, "--save", ""], cwd=folder, stdout=subprocess.DEVNULL
    ) as server:
        try:
            until(lambda: listens(port))
            yield f"redis://{LOOPBACK}:{port}"
        finally:
            server.terminate()


@pytest.fixture
def driver(redis_url):
    with Driver(redis_url) as own:
        yield own
