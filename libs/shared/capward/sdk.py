"""For workers written with the CAP SDK (`cap-sdk-python`), which this module does not import."""

import os
from typing import TypeVar

__all__ = ["with_token"]

A = TypeVar("A")


def with_token(agent: A, token: str | None = None) -> A:
    """Make a `cap.runtime.Agent` put its token on every packet, and return it.

    The token defaults to CAPWARD_WORKER_TOKEN. Call this before the agent starts.
    """
    secret = (os.environ.get("CAPWARD_WORKER_TOKEN", "") if token is None else token).strip()
    if not secret:
        raise ValueError("there is no token. Pass one, or set CAPWARD_WORKER_TOKEN.")
    kind = type(agent)
    if not isinstance(getattr(kind, "session_token", None), property):
        raise TypeError(f"with_token takes a cap.runtime.Agent, not a {kind.__name__}")
    agent.__class__ = type(kind.__name__, (kind,), {"session_token": property(lambda _: secret)})
    return agent
