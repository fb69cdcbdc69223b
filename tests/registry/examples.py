"""The example documents of the boundary specification, ADR-009."""

SCHEMA = {"type": "object", "required": ["text"]}
TOPICS = {
    "scope": "system",
    "scope_id": "topics",
    "data": {
        "job.demo.echo": {
            "name": "job.demo.echo",
            "pool": "default",
            "input_schema_id": "demo/EchoInput",
            "output_schema_id": None,
            "pack_id": "demo-pack",
            "requires": [],
            "risk_tags": ["internal"],
            "status": "active",
        }
    },
}
WORKERS = {
    "scope": "system",
    "scope_id": "workers",
    "data": {
        "worker-demo-1": {
            "worker_id": "worker-demo-1",
            "credential_hash": "$argon2id$v=19$m=65536,t=3,p=1$...",
            "allowed_pools": ["default"],
            "allowed_topics": ["job.demo.echo"],
            "pack_id": "demo-pack",
            "created_by": "pack-install",
            "created_at": "2026-04-07T10:00:00Z",
            "revoked_at": None,
        }
    },
}
DEFAULT = {
    "scope": "system",
    "scope_id": "default",
    "data": {
        "boundary_hardening": {
            "schema_enforcement": "warn",
            "worker_attestation": "off",
            "worker_readiness_required": False,
        }
    },
}
DOCUMENTS = (TOPICS, WORKERS, DEFAULT)
