"""The built wheel, and the services on servers that we did not configure."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from capward.mesh.connect.connection_file import ConnectionFile
from capward.mesh.protocol import subjects
from capward.mesh.runtime.settings import SERVICES
from tests.deploy.first_job import double
from tests.support.mesh import Mesh, is_healthy, until

ROOT = Path(__file__).parents[2]
PACKAGES = ("capward", "capward_cli", *(f"capward_{name}" for name in SERVICES))


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.heavy
async def test_the_wheel_runs_a_job_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    scripts = {str(file.relative_to(file.parents[1])) for file in ROOT.glob("services/*/*/*.lua")}
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if name.endswith(".lua")}
    assert shipped
    assert shipped >= scripts

    home = tmp_path / "venv"
    python = home / "bin" / "python"
    venv.create(home, symlinks=True)
    install = ("install", "--no-deps", "--no-index", "--disable-pip-version-check", wheel)
    run(sys.executable, "-m", "pip", "--python", python, *install, cwd=tmp_path)
    # A folder named in a .pth file lends its packages, but not its own editable installs.
    (site,) = home.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    origins = f"for name in {PACKAGES}: print(__import__(name).__path__[0])"
    found = run(python, "-c", origins, cwd=tmp_path).splitlines()
    assert found == [str(site / name) for name in PACKAGES]

    with Mesh(tmp_path / "mesh", capward=str(home / "bin" / "capward"), closed=True) as mesh:
        assert await double(mesh.connection, 21) == 42


async def test_services_run_unchanged_on_plain_servers(plain_servers):
    servers, roles = plain_servers, ("worker", "publisher")
    for name in SERVICES:
        servers.start_service(name, wait=False)
    until(lambda: is_healthy(servers.http), 60)
    logins = ConnectionFile(
        servers.api_url,
        servers.api_key,
        nats=dict.fromkeys(roles, servers.nats_url),
        redis=servers.payload_urls,
    )
    assert await double(logins, 5, outcomes=subjects.OUTCOME) == 10
