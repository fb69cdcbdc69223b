from capward.mesh.process import run
from capward_gateway.main import wire

raise SystemExit(run("gateway", wire))
