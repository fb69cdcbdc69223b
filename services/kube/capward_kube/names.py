"""The names that clusters store, and the ports and paths that the manifests point at."""

from typing import Final

SCHEDULER: Final = "capward"

POLICY: Final = "capward/policy"  # the label that protects a namespace; an annotation of its Pods
PROFILE: Final = "capward/profile"
OPERATION: Final = "capward/operation"
EVIDENCE: Final = "capward/evidence-digest"
RETRIED: Final = "capward/retried-at"

WEBHOOK_PORT: Final = 8443
EXTENDER_PORT: Final = 8444
HEALTH_PORT: Final = 8080
ADMIT_PATH: Final = "/admit"
