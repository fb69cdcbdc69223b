"""The validator: whether a job, or its output, meets its topic's rules."""
