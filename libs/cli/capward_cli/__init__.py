"""The `capward` command."""
