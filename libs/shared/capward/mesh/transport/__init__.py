"""NATS and Redis mechanics that only services use."""
