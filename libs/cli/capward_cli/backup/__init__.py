"""`capward backup` and `capward restore`: authority, keys and evidence in one file."""
