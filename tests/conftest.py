"""Fixtures that run real meshes on free loopback ports."""

from contextlib import ExitStack

import pytest

from tests.support.actors import Scene
from tests.support.mesh import Mesh, PlainServers

SERVER_FIXTURES = {"mesh", "closed_mesh", "new_mesh", "plain_servers"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that starts a mesh without these fixtures has to say so itself."""
    for item in items:
        if SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.heavy)


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    """One mesh started with `--observe`, shared by a module's tests."""
    with Mesh(tmp_path_factory.mktemp("mesh")) as running:
        yield running


@pytest.fixture(scope="module")
def closed_mesh(tmp_path_factory):
    """One mesh as a plain `capward up` makes it, shared by a module's tests."""
    with Mesh(tmp_path_factory.mktemp("closed"), closed=True) as running:
        yield running


@pytest.fixture
def new_mesh(tmp_path_factory):
    """`new_mesh(*up_args, env=None, closed=False)` starts a mesh that ends with the test."""
    with ExitStack() as meshes:

        def start(*up_args, env=None, closed=False):
            folder = tmp_path_factory.mktemp("mesh")
            return meshes.enter_context(Mesh(folder, *up_args, env=env, closed=closed))

        yield start


@pytest.fixture
def plain_servers(tmp_path_factory):
    with PlainServers(tmp_path_factory.mktemp("plain")) as servers:
        yield servers


@pytest.fixture
async def scene(mesh):
    async with Scene(mesh) as own:
        own.flags(
            schema_enforcement="warn", worker_attestation="off", worker_readiness_required=False
        )
        yield own
