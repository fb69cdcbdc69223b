"""The projector: the fleet as it is now."""
