"""Errors for a wrong argument or setting. Those that users catch are in `capward.errors`."""

import re
from typing import Final

from capward.errors import CapwardError

DNS_LABEL: Final = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"


class ConfigurationError(CapwardError):
    """An argument or a credential is wrong. Nothing was changed."""


def check_label(text: str, what: str, longest: int = 63) -> None:
    if not (isinstance(text, str) and re.fullmatch(DNS_LABEL, text) and len(text) <= longest):
        raise ConfigurationError(
            f"the {what} {str(text)[:80]!r} is not a Kubernetes name: up to {longest} lower-case "
            "letters, digits and inner hyphens"
        )


class SetupError(CapwardError):
    """A setting or the stored data keeps the service from starting. Waiting will not help."""
