"""The dispatcher: job state, worker choice, retries and outcomes."""
