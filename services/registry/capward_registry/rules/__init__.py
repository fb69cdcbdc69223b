"""What each write does to the registry: plain functions from a State to a Plan, with no I/O."""
