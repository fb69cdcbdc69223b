"""Every route under /api/v1, one module per noun."""

from typing import Final

from capward_gateway.routes import (
    backup,
    config,
    credentials,
    declarations,
    dlq,
    evidence,
    jobs,
    keys,
    live,
    memory,
    metrics,
    nodes,
    packs,
    placement,
    rollout,
    schemas,
    status,
    topics,
    trust,
    workers,
)

ROUTES: Final = (
    *status.routes,
    *topics.routes,
    *schemas.routes,
    *credentials.routes,
    *workers.routes,
    *config.routes,
    *jobs.routes,
    *dlq.routes,
    *evidence.routes,
    *backup.routes,
    *keys.routes,
    *trust.routes,
    *memory.routes,
    *packs.routes,
    *declarations.routes,
    *rollout.routes,
    *placement.routes,
    *nodes.routes,
    *live.routes,
    *metrics.routes,
)
