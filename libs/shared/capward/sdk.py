"""For workers written with the CAP SDK (`cap-sdk-python`)."""

import os
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlencode

from capward.mesh.connect import worker_settings

__all__ = ["trust_options", "with_token"]

A = TypeVar("A")


def with_token(agent: A, token: str | None = None) -> A:
    """Make a `cap.runtime.Agent` put its token on every packet, and return it.

    The token defaults to CAPWARD_WORKER_TOKEN. Call this before the agent starts.
    """
    secret = worker_settings.token_in(dict(os.environ)) if token is None else token.strip()
    if not secret:
        raise ValueError("there is no token. Pass one, or set CAPWARD_WORKER_TOKEN.")
    kind = type(agent)
    if not isinstance(getattr(kind, "session_token", None), property):
        raise TypeError(f"with_token takes a cap.runtime.Agent, not a {kind.__name__}")
    agent.__class__ = type(kind.__name__, (kind,), {"session_token": property(lambda _: secret)})
    return agent


def trust_options(env_file: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Arguments for an `Agent` in CAP's trust mode, from what `capward worker enrol` wrote."""
    import nats
    from cap.worker_trust import WorkerTrustConfig

    from capward.mesh.connect import tls
    from capward.mesh.connect.connection import Logins
    from capward.mesh.protocol import signing

    environment = worker_settings.environment_with(env_file)
    if (trust := worker_settings.trust_in(environment)) is None:
        raise ValueError(
            "CAPWARD_TRUST_FILE is not set. `capward worker enrol` writes a .env with it."
        )
    enrolment, logins = trust.enrolment, Logins.find("worker", None, None, environment)
    worker_id = worker_settings.own_id(environment.get("CAPWARD_WORKER_ID") or enrolment.worker_id)
    login: dict[str, Any] = worker_settings.nats_login(
        logins.nats, worker_id, worker_settings.token_in(environment)
    )
    login |= tls.nats_options(logins.nats, logins.ca)
    redis_url = logins.redis
    if logins.ca and redis_url.startswith("rediss://"):
        redis_url += ("&" if "?" in redis_url else "?") + urlencode({"ssl_ca_certs": logins.ca})
    return {
        "nats_url": logins.nats,
        "redis_url": redis_url,
        "worker_id": worker_id,
        "pool": environment.get("CAPWARD_POOL", ""),
        "connect_fn": partial(nats.connect, **login),
        "private_key": trust.key,
        "worker_trust_mode": "enforce",
        "worker_trust": WorkerTrustConfig(
            worker_id=worker_id,
            expected_agent_id=enrolment.agent_id,
            tenant_id=enrolment.tenant_id,
            audience=signing.AUDIENCE,
            proof_key_id=enrolment.proof_key_id,
            proof_private_key=trust.key,
            expected_scheduler_id=enrolment.scheduler_id,
            scheduler_public_keys=trust.mesh_keys,
            sdk_version="cap-python/v2",
        ),
    }
