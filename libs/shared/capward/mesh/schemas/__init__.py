"""JSON Schema: references, the cost of validating, and compiling."""
