"""Placement."""

from capward_gateway.routing import Routes

routes = Routes()
