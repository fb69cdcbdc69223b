"""Fixtures that run real meshes on free loopback ports."""

from contextlib import ExitStack

import pytest

from tests.support.actors import Scene
from tests.support.mesh import Mesh, PlainServers

SERVER_FIXTURES = {"mesh", "new_mesh", "plain_servers"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that starts a mesh without these fixtures has to say so itself."""
    for item in items:
        if SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.heavy)


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    """One mesh with the default flags, shared by a module's tests."""
    with Mesh(tmp_path_factory.mktemp("mesh")) as running:
        yield running


@pytest.fixture
def new_mesh(tmp_path_factory):
    """`new_mesh(*up_args, env=None)` starts a mesh that ends with the test."""
    with ExitStack() as meshes:

        def start(*up_args, env=None):
            return meshes.enter_context(Mesh(tmp_path_factory.mktemp("mesh"), *up_args, env=env))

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
