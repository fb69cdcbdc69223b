"""The reaper's own failures. A server's refusal or outage raises capward's usual errors."""

from capward.errors import CapwardError
from capward.mesh.base.errors import ConfigurationError

__all__ = ["ConfigurationError", "PublicationError"]


class PublicationError(CapwardError):
    """An event was not published as its publisher promises."""
