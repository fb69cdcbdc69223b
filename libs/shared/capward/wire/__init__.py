"""Protobuf messages, generated from `proto/` by `deploy/dev generate`."""
