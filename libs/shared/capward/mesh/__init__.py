"""What the services share. Internal: nothing here is promised to stay."""
