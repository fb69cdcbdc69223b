"""Checking the URLs of servers."""

from urllib.parse import urlsplit

import httpx

from capward.mesh import tls
from capward_reaper.core.errors import ConfigurationError


def checked_url(url: str, what: str) -> str:
    """A URL that is safe to print. The error leaves it out, since it may hold a password."""
    url = url.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        usable = usable and httpx.URL(url).host and url.isprintable()
    except (ValueError, httpx.InvalidURL):
        usable = False
    if not usable or set(url) & set("@?# "):
        raise ConfigurationError(
            f"{what} is not a URL such as https://host:port, without a user, a query or spaces"
        )
    return url


def is_loopback(url: str) -> bool:
    return tls.is_loopback(urlsplit(url).hostname or "")


def checked_secret(text: str, what: str) -> str:
    """HTTP libraries quote a header that they cannot send, so a bad one must not reach them."""
    text = text.strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ConfigurationError(f"{what} is empty or holds characters that none has")
    return text
