from capward.mesh.process import run
from capward_verifier.main import wire

raise SystemExit(run("verifier", wire))
