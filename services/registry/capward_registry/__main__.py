from capward.mesh.process import run
from capward_registry.main import wire

raise SystemExit(run("registry", wire))
