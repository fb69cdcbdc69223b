import json

import pytest

from capward_cli import main


@pytest.fixture
def cli(mesh, capsys, monkeypatch):
    """`cli(*args, code=0)` runs the command in this process, and returns what it printed."""
    monkeypatch.setenv("CAPWARD_DIR", str(mesh.directory))
    monkeypatch.delenv("CAPWARD_URL", raising=False)

    def run(*args, code=0):
        capsys.readouterr()
        status = main.run([str(each) for each in args])
        printed = capsys.readouterr()
        assert status == code, printed
        return json.loads(printed.out) if "--json" in args else printed.out + printed.err

    return run
