"""The event stream of `GET /events`, which the dashboard follows."""
