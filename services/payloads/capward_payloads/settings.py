"""The payloads service's settings."""

from capward.mesh.runtime.settings import (
    RETENTION_SECONDS,
    FilePath,
    Port,
    Seconds,
    ServiceSettings,
)


class Settings(ServiceSettings, frozen=True):
    payload_port: Port = 6380  # on http_host, for the Redis protocol; replicas share it
    tls_cert: FilePath = ""
    tls_key: FilePath = ""
    allow_plaintext: bool = False
    publisher_password: str = ""  # of the login `publisher`, which acts for all tenants
    worker_password: str = ""  # of the shared login `worker`; without one there is no such login
    retention_seconds: Seconds = RETENTION_SECONDS
