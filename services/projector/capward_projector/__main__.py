from capward.mesh.runtime.process import run
from capward_projector.main import wire
from capward_projector.settings import Settings

raise SystemExit(run("projector", Settings, wire))
