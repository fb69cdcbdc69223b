"""Finding a NATS server that is new enough, fetching one, and refusing an older one."""

import hashlib
import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from capward.mesh.base.errors import SetupError
from capward.mesh.protocol import nats_version
from capward_cli.local import nats_download, programs
from capward_cli.local.ports import LOOPBACK
from capward_cli.local.temporary import own_environment


def fake_server(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    program = folder / "nats-server"
    program.write_text(f"#!/bin/sh\necho nats-server: v{version}\n")
    program.chmod(0o755)
    return str(program)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, on a machine where no server is installed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setattr(programs, "_installed", lambda _: ())
    return tmp_path / "a cache" / "capward"


@pytest.mark.parametrize(
    ("text", "supported"),
    [("v2.9.25", False), ("2.10.0", True), ("v2.11.0-RC.1", True), ("3.0.0", True), ("", False)],
)
def test_versions_are_compared_as_numbers(text, supported):
    assert nats_version.is_supported(text) == supported


def test_the_first_that_is_new_enough_is_used_and_the_cache_comes_last(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(programs, "EXTRA_FOLDERS", ())
    versions = {"old": "2.9.10", "new": "2.10.1", "newer": "2.12.0", "capward": "2.10.27"}
    made = {name: fake_server(tmp_path / name, version) for name, version in versions.items()}
    monkeypatch.setenv("PATH", ":".join(str(tmp_path / name) for name in ("old", "new", "newer")))
    assert programs.find_nats() == made["new"]
    monkeypatch.setenv("PATH", str(tmp_path / "old"))
    assert programs.find_nats() == made["capward"]
    os.truncate(made["capward"], 0)
    with pytest.raises(SetupError, match=r"2\.10 or later\. Run: \w+ install .*nats-server$"):
        programs.find_nats()


@pytest.mark.heavy
def test_a_package_that_debian_did_not_sign_is_not_unpacked(cache, tmp_path, monkeypatch, capsys):
    mirror, package = tmp_path / "mirror", tmp_path / "package"
    fake_server(package / "usr/sbin", "2.10.27")
    control = "Package: nats-server\nVersion: 2.10.27\nArchitecture: all\n"
    (package / "DEBIAN").mkdir()
    (package / "DEBIAN/control").write_text(f"{control}Maintainer: a\nDescription: a\n")
    index = mirror / "dists" / nats_download.SUITE / "main/binary-all/Packages"
    index.parent.mkdir(parents=True)
    subprocess.run(["dpkg-deb", "--build", package, mirror / "a.deb"], check=True)
    data = (mirror / "a.deb").read_bytes()
    digest = hashlib.sha256(data).hexdigest()
    index.write_text(f"{control}Filename: a.deb\nSize: {len(data)}\nSHA256: {digest}\n")
    digest = hashlib.sha256(index.read_bytes()).hexdigest()
    (index.parents[2] / "Release").write_text(
        f"Suite: {nats_download.SUITE}\nComponents: main\nDate: Thu, 01 Jan 2026 00:00:00 UTC\n"
        f"SHA256:\n {digest} {index.stat().st_size} main/binary-all/Packages\n"
    )
    (tmp_path / "lax.conf").write_text(
        'Acquire::AllowInsecureRepositories "true";\nAPT::Get::AllowUnauthenticated "true";\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "lax.conf"))
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("DEBIAN_MIRROR", mirror.as_uri())
    with pytest.raises(SetupError, match=r"not signed.*Run: "):
        programs.find_nats()
    assert str(cache) in capsys.readouterr().err
    assert [path.name for path in cache.iterdir()] == ["nats-server.lock"]


@pytest.mark.slow
@pytest.mark.heavy
def test_two_at_once_share_one_download_which_replaces_a_damaged_program(cache):
    os.truncate(fake_server(cache, "2.10.27"), 0)

    def find(_):
        return os.stat(programs.find_nats()).st_ino

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(find, range(2)))) == 1
    assert programs.is_supported_nats(str(cache / "nats-server"))
    assert sorted(path.name for path in cache.iterdir()) == ["nats-server", "nats-server.lock"]


@pytest.mark.heavy
def test_a_service_refuses_an_older_server():
    with socket.create_server((LOOPBACK, 0)) as listener:
        listener.settimeout(30)
        url = f"nats://{LOOPBACK}:{listener.getsockname()[1]}"
        with (
            subprocess.Popen(
                programs.service_command("evaluator"),
                env=own_environment({"CAPWARD_NATS_URL": url}),
                stderr=subprocess.PIPE,
                text=True,
            ) as service,
            listener.accept()[0] as link,
            link.makefile("rb") as lines,
        ):
            link.settimeout(30)
            info = {"server_id": "old", "version": "2.9.10", "max_payload": 2**20, "headers": True}
            try:
                link.sendall(f"INFO {json.dumps(info)}\r\n".encode())
                for line in lines:
                    link.sendall(b"PONG\r\n" * line.startswith(b"PING"))
                said = service.communicate(timeout=30)[1]
            finally:
                service.kill()
    assert service.returncode == 2
    assert "is version 2.9.10, and capward needs 2.10 or later" in said
