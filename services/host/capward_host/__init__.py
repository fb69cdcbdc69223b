"""The node host: applies a declaration, and owns only its footprint."""
