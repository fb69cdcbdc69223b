"""The gateway: HTTP, translated to the bus."""
