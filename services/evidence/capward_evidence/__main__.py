from capward.mesh.runtime.process import run
from capward_evidence.main import wire
from capward_evidence.settings import Settings

raise SystemExit(run("evidence", Settings, wire))
