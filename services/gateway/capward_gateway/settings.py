"""The gateway's settings."""

from capward.mesh.runtime.listening import ListenerSettings
from capward.mesh.runtime.settings import Port


class Settings(ListenerSettings, frozen=True):
    http_port: Port = 8081
    grpc_port: Port = 0  # 0 for none
    cors_origins: str = ""  # other sites that may read the API, separated by commas
