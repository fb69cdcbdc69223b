"""The reaper's own failures. A server that refuses or is away raises capward's usual errors."""

from capward.errors import CapwardError
from capward.mesh.base.errors import ConfigurationError

__all__ = ["ConfigurationError", "PublicationError"]


class PublicationError(CapwardError):
    """An event was not published as its publisher promises."""
