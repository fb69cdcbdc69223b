"""The payloads service: who may read or write which payload."""
