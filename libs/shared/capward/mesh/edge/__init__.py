"""Records and commands for nodes and placement."""
