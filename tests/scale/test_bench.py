"""The benchmark's measures, at sizes that say nothing about speed. Each checks its own results."""

import json

import pytest

from capward_cli.main import run

pytestmark = [pytest.mark.slow, pytest.mark.heavy, pytest.mark.timeout(300)]


def bench(capsys, options):
    assert run(["bench", "--json", "--rounds", "1", *options.split()]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_tenth_of_the_tenants_is_busy(capsys):
    found = bench(capsys, "--tenants 20 --jobs 100")
    share = found["jobs_per_second"] / found["one_tenant_as_many_clients"]
    assert (found["busy"], found["share_of_as_many_clients"]) == (2, pytest.approx(share, abs=0.05))


def test_large_payloads_come_back_whole(capsys):
    found = bench(capsys, "--large 5")
    assert found["in_each_round"] == [found["times_the_copy"]]
