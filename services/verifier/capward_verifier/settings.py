"""The verifier's settings."""

from capward.mesh.runtime.settings import Seconds, ServiceSettings


class Settings(ServiceSettings, frozen=True):
    token_key: str = ""  # keys the digests in its cache
    callout_key: str = ""  # signs its answers to NATS auth callout
    system_url: str = ""  # its login in the NATS system account, with callout_key
    session_seconds: Seconds = 3600  # the life of a token from the trust exchange
