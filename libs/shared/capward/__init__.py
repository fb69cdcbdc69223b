"""capward: the trust boundary of a job fleet on NATS."""

__version__ = "0.1.0"
