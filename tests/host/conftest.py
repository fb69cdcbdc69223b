import pytest

from tests.host.machine import Machine


@pytest.fixture
def node(tmp_path):
    return Machine(tmp_path / "node")
