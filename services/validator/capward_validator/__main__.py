from capward.mesh.runtime.process import run
from capward_validator.main import wire
from capward_validator.settings import Settings

raise SystemExit(run("validator", Settings, wire))
