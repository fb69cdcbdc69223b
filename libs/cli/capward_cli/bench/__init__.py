"""The benchmark: the mesh with every check on, beside a bare relay on the same machine."""
