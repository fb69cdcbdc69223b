"""Finding and joining a mesh, for services, commands and the two libraries alike."""
