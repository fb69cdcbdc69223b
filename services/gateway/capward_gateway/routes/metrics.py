"""The mesh's own metrics."""

from capward_gateway.routing import Routes

routes = Routes()
