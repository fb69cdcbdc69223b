"""The reaper's own failures. A server that refuses or is away raises capward's usual errors."""

from capward._configuration import ConfigurationError
from capward.errors import CapwardError

__all__ = ["ConfigurationError", "PublicationError"]


class PublicationError(CapwardError):
    """An event was not published as its publisher promises."""
