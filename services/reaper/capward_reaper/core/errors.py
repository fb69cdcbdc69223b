"""The reaper's own failures. A server that refuses or is away raises capward's usual errors."""

from capward.errors import CapwardError


class ConfigurationError(CapwardError):
    """An argument or a credential is wrong. No Pod was deleted."""


class PublicationError(CapwardError):
    """An event was not published as its publisher promises."""
