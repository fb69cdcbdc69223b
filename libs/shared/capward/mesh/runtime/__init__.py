"""A service's process: settings, health, metrics and its copy of the registry."""
