"""A node's link to the mesh."""
