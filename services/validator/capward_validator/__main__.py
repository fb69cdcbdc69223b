from capward.mesh.process import run
from capward_validator.main import wire

raise SystemExit(run("validator", wire))
