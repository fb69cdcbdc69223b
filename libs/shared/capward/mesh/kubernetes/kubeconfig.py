"""Reading kubeconfig files. A setting that would change who we act as is never ignored.

The records are lightkube's. Its loader is not used: docs/pods.md, "Credentials", says why.
"""

import base64
import json
import os
import ssl
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final, TypeVar

import msgspec
from lightkube.config import models

from capward.mesh.base.errors import ConfigurationError
from capward.mesh.connect.urls import checked_secret, checked_url
from capward.mesh.kubernetes.access import Access, read_token, tls_context
from capward.mesh.protocol import documents

PLUGIN_SECONDS: Final = 60
_UNSUPPORTED: Final = ("auth-provider", "username", "as", "as-uid", "as-groups", "as-user-extra")
_TEXT_KEYS: Final = ("name", "current-context", "cluster", "user", "token", "value")

T = TypeVar("T")


class _Cluster(models.Cluster, rename="kebab"):
    server: str = ""  # lightkube's default is localhost:8080
    tls_server_name: str | None = None
    proxy_url: str | None = None


class _Plugin(models.UserExec, rename="camel"):
    provide_cluster_info: bool | None = None


class _User(models.User):
    exec: _Plugin | None = None


class _Identity(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""


class _PluginOutput(msgspec.Struct):
    status: _Identity


class _File(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    contexts: list[dict[str, Any]] | None = None
    clusters: list[dict[str, Any]] | None = None
    users: list[dict[str, Any]] | None = None


def ambient_files() -> list[Path]:
    """The files that kubectl would read."""
    named = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
    paths = named or [Path.home() / ".kube" / "config"]
    if not (found := [path for path in paths if path.exists()]):
        raise ConfigurationError(
            f"there is no kubeconfig at {', '.join(map(str, paths))}. Name one, or run in a Pod."
        )
    return found


def load(paths: Sequence[Path], context: str | None) -> Access:
    """Among several files, the first to define a name wins."""
    files = {path: _read(path) for path in paths}
    if context is None:
        context = next(filter(None, (file.current_context for file in files.values())), None)
        if context is None:
            raise ConfigurationError(f"{paths[0]} has no current-context. Name a context.")
    chosen, _ = _entry(files, "context", context, models.Context)
    cluster, folder = _entry(files, "cluster", chosen.cluster, _Cluster)
    server = checked_url(cluster.server, f"the server of cluster {chosen.cluster!r}")
    access = Access(context, server, partial(load, paths, context), proxy=cluster.proxy_url or None)
    if server.lower().startswith("http:"):  # as for `kubectl proxy`; no secret travels in the clear
        return access
    authority = _pem(cluster.certificate_auth_data, cluster.certificate_auth, folder, "authority")
    access.tls = tls_context(authority, f"the certificate authority of cluster {chosen.cluster!r}")
    if cluster.insecure:
        if authority:
            raise ConfigurationError(
                f"cluster {chosen.cluster!r} has both a certificate authority and "
                "insecure-skip-tls-verify. Keep one."
            )
        access.tls.check_hostname, access.tls.verify_mode = False, ssl.CERT_NONE
    access.server_name = cluster.tls_server_name
    if chosen.user:
        user, folder = _entry(files, "user", chosen.user, _User)
        identity = _identity(user, folder, cluster, authority)
        _load_client_certificate(access.tls, identity, chosen.user)
        if identity.token:
            access.token = checked_secret(identity.token, f"the token of user {chosen.user!r}")
    return access


def _read(path: Path) -> _File:
    document = documents.load(documents.read_bytes(path), str(path), _TEXT_KEYS)
    return _convert(document, _File, f"{path} is not a kubeconfig")


def _convert(value: Any, record: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, record)
    except msgspec.ValidationError as error:  # these name types and places, never values
        raise ConfigurationError(f"{what}: {error}") from None


def _entry(files: dict[Path, _File], kind: str, name: str, record: type[T]) -> tuple[T, Path]:
    """The entry, and the folder that its relative paths start from."""
    known: list[str] = []
    for path, file in files.items():
        entries = getattr(file, f"{kind}s") or []
        known += (str(each.get("name")) for each in entries)
        found = [each.get(kind) or {} for each in entries if each.get("name") == name]
        if len(found) > 1:
            raise ConfigurationError(f"{path} defines the {kind} {name!r} twice. Keep one.")
        if found:
            entry = _convert(found[0], record, f"{path}, {kind} {name!r}")
            if key := next((key for key in _UNSUPPORTED if found[0].get(key)), None):
                raise ConfigurationError(
                    f"{path}, {kind} {name!r}: `{key}` is not supported. "
                    "Use a token, a client certificate or an exec plugin."
                )
            return entry, path.absolute().parent
    raise ConfigurationError(
        f"{', '.join(map(str, files))} has no {kind} {name!r}. "
        f"It has: {', '.join(known[:20]) or 'none'}."
    )


def _pem(data: str | None, file: str | None, folder: Path, what: str) -> bytes | None:
    if not data:
        return documents.read_bytes(folder / file) if file else None
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise ConfigurationError(f"the kubeconfig's {what} data is not base64") from None


def _identity(user: _User, folder: Path, cluster: _Cluster, authority: bytes | None) -> _Identity:
    token = read_token(folder / user.token_file) if user.token_file else user.token
    certificate = _pem(user.client_cert_data, user.client_cert, folder, "certificate")
    key = _pem(user.client_key_data, user.client_key, folder, "key")
    if user.exec and not (token or certificate):
        spec: dict[str, Any] = {"interactive": False}
        if user.exec.provide_cluster_info:
            data = base64.b64encode(authority).decode() if authority else None
            spec["cluster"] = {"server": cluster.server, "certificate-authority-data": data}
        return _run_plugin(user.exec, folder, spec)
    texts = ((each or b"").decode("ascii", "ignore") for each in (certificate, key))
    return _Identity(token or "", *texts)


def _run_plugin(plugin: _Plugin, folder: Path, spec: dict[str, Any]) -> _Identity:
    command = str(folder / plugin.command) if os.sep in plugin.command else plugin.command
    request = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": spec}
    variables = {each.name: each.value for each in plugin.env or ()}
    try:
        output = subprocess.run(
            [command, *(plugin.args or ())],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PLUGIN_SECONDS,
            check=True,
        ).stdout
        return msgspec.json.decode(output, type=_PluginOutput).status
    except OSError as error:
        cause = f"cannot be run ({error.strerror})"
    except subprocess.TimeoutExpired:
        cause = f"did not finish in {PLUGIN_SECONDS} s"
    except subprocess.CalledProcessError as error:
        cause = f"exited with {error.returncode}. Run it by hand to see why"
    except (msgspec.DecodeError, ValueError):
        cause = "did not print an ExecCredential"
    raise ConfigurationError(f"the credential plugin {plugin.command!r} {cause}")


def _load_client_certificate(tls: ssl.SSLContext, identity: _Identity, user: str) -> None:
    if not (identity.client_certificate_data or identity.client_key_data):
        return
    with tempfile.NamedTemporaryFile("w") as file:  # mode 0600; `ssl` takes keys only from files
        file.write(f"{identity.client_certificate_data}\n{identity.client_key_data}")
        file.flush()
        try:
            tls.load_cert_chain(file.name, password="")
        except ssl.SSLError:
            raise ConfigurationError(
                f"the client certificate and key of user {user!r} are not an unencrypted PEM pair"
            ) from None
