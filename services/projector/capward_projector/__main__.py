from capward.mesh.process import run
from capward_projector.main import wire

raise SystemExit(run("projector", wire))
