"""The Merkle log: its tree, its checkpoints and its exported files."""
