"""What the dashboard follows."""

from capward_gateway.routing import Routes

routes = Routes()
