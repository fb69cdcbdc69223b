"""The evidence collector: an index of the log of record."""
