"""The demo: a mesh of its own, SDK workers, and a check of each step."""
