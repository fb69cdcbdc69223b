from capward.mesh.process import run
from capward.mesh.tls import check_listener
from capward_gateway.main import wire

raise SystemExit(run("gateway", wire, check_listener))
