"""A service's settings, read from `CAPWARD_<NAME>` or from the file named in `…_FILE`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Final

import msgspec

from capward.errors import CapwardError
from capward.mesh.records import Flags

SERVICES: Final = (
    "registry",
    "verifier",
    "validator",
    "projector",
    "dispatcher",
    "evidence",
    "evaluator",
    "gateway",
)
FLAG_VARIABLES: Final = ("SCHEMA_ENFORCEMENT", "WORKER_ATTESTATION", "WORKER_READINESS_REQUIRED")
_PATHS: Final = ("tls_ca", "tls_cert", "tls_key")

Seconds = Annotated[float, msgspec.Meta(gt=0, le=10 * 365 * 86400)]
Count = Annotated[int, msgspec.Meta(gt=0)]
Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]


class SetupError(CapwardError):
    """A setting or the stored data keeps the service from starting. Waiting will not help."""


def other_format(path: Path, found: int, known: int) -> SetupError:
    return SetupError(
        f"{path} has format {found}; this release reads {known}. "
        "Run the release that wrote it, or a later one."
    )


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    nats_url: str = "nats://127.0.0.1:4222"
    redis_url: str = "redis://127.0.0.1:6379"
    redis_failover: bool = False  # Redis may lose its last writes; a Sentinel URL implies it
    stream_replicas: Annotated[int, msgspec.Meta(ge=1, le=5)] = 1  # copies, in a NATS cluster
    data_dir: str = ".capward/evidence"  # evidence: where the index is kept
    archive_dir: str = ""  # evidence: by default, `archive` in data_dir
    evidence_key: str = ""  # evidence: the secret from which the checkpoint key is derived
    evidence_origin: str = ""  # evidence: the log's name; by default derived from its key
    evidence_bytes: Count = 2**30  # the stream's budget, at which new jobs are refused
    auto_archive: bool = True
    api_key: str = ""  # registry: the first admin key, stored on first start
    token_key: str = ""  # verifier: keys the digests in its cache
    callout_key: str = ""  # verifier: signs its answers to NATS auth callout
    system_url: str = ""  # verifier: its login in the NATS system account, with callout_key
    pools_path: str = ""  # registry: a pools.yaml that fills an empty topic registry
    http_host: str = "127.0.0.1"  # gateway
    http_port: Port = 8081
    grpc_port: Port = 0  # gateway; 0 for none
    health_port: Port = 0  # serves /healthz and /readyz on http_host; 0 for none
    cors_origins: str = ""  # gateway: other sites that may read the API, separated by commas
    tls_ca: str = ""  # a file with the CAs that NATS and Redis are checked against
    tls_cert: str = ""  # gateway: a file with the certificate for HTTPS and gRPC
    tls_key: str = ""  # gateway: a file with its key
    allow_plaintext: bool = False  # gateway: may listen beyond loopback without TLS
    authority_seconds: Seconds = 5  # an unconfirmed replica holds its work after this
    liveness_seconds: Seconds = 30  # a silent worker is dead after this
    forget_seconds: Seconds = 600  # and leaves the snapshot after this
    session_seconds: Seconds = 3600  # the life of a token from the trust exchange
    snapshot_seconds: Seconds = 5
    retention_seconds: Seconds = 86400  # how long a job is kept after its outcome
    max_workers: Count = 20_000  # workers without a credential are not tracked past this
    max_waiting: Count = 1_000_000  # jobs without a worker, before `overloaded`
    max_intake: Count = 200_000  # submissions not yet judged, before `overloaded`
    seed_flags: Flags = Flags()  # registry: from FLAG_VARIABLES, stored on first start

    def __repr__(self) -> str:
        return "Settings(...)"  # URLs and keys are secret

    @property
    def fails_over(self) -> bool:
        return self.redis_failover or is_sentinel_url(self.redis_url)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Settings":
        values = {
            field.name: _convert(f"CAPWARD_{field.name.upper()}", text, field.type)
            for field in msgspec.structs.fields(cls)
            if (text := lookup(environment, f"CAPWARD_{field.name.upper()}"))
        }
        values |= {name: lookup_path(environment, f"CAPWARD_{name.upper()}") for name in _PATHS}
        types = {field.name: field.type for field in msgspec.structs.fields(Flags)}
        values["seed_flags"] = {
            name.lower(): _convert(name, text.lower(), types[name.lower()])
            for name in FLAG_VARIABLES
            if (text := lookup(environment, name))
        }
        return msgspec.convert(values, cls)


def is_sentinel_url(url: str) -> bool:
    return url.partition("://")[0].endswith("+sentinel")


def lookup(environment: Mapping[str, str], name: str) -> str:
    if path := environment.get(f"{name}_FILE"):
        try:
            return Path(path).read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise SetupError(f"{name}_FILE cannot be read: {error}") from None
    return environment.get(name, "").strip()


def lookup_path(environment: Mapping[str, str], name: str) -> str:
    """For a variable that names a file anyway, and so means the same with `_FILE`."""
    path = (environment.get(f"{name}_FILE") or environment.get(name, "")).strip()
    if "-----BEGIN" in path or "\n" in path:  # an error about the path would show the key
        raise SetupError(f"{name} takes the path of a PEM file, not its text")
    return path


def _convert(name: str, text: str, kind: object) -> object:
    try:
        return msgspec.convert(text, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{name} is not valid: {error}") from None
