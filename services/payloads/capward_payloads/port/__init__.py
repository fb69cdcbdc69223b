"""The payload port: the part of the Redis protocol that the stock SDKs use."""
