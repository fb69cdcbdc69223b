import json
from types import SimpleNamespace

import pytest

from capward_cli.main import run
from tests.pods.conftest import no_ambient_access, serve, tls

__all__ = ["no_ambient_access", "serve", "tls"]


@pytest.fixture
def kube(capsys):
    """Runs `capward kube ...` in this process. With --json, `items` are the manifests."""

    def command(*arguments):
        code = run(["kube", *map(str, arguments)])
        out, err = capsys.readouterr()
        items = json.loads(out).get("items") if "--json" in arguments else None
        return SimpleNamespace(code=code, out=out, err=err, items=items)

    return command
