from capward.mesh.process import run
from capward_evidence.main import wire

raise SystemExit(run("evidence", wire))
