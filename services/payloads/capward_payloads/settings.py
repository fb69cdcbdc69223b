"""The payloads service's settings."""

from capward.mesh.runtime.listening import ListenerSettings
from capward.mesh.runtime.settings import RETENTION_SECONDS, Port, Seconds


class Settings(ListenerSettings, frozen=True):
    payload_port: Port = 6380  # on http_host, for the Redis protocol; replicas share it
    publisher_password: str = ""  # of the login `publisher`, which acts for all tenants
    worker_password: str = ""  # of the shared login `worker`; without one there is no such login
    login_seconds: Seconds = 10  # a connection that has not logged in by then is closed
    retention_seconds: Seconds = RETENTION_SECONDS
