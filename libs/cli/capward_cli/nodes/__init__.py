"""Making what a node needs: its declaration, and the host as one file."""
