"""Reading and writing the registry: Redis, the write queue, and the evidence of each write."""
