from capward.mesh.runtime.process import run
from capward_dispatcher.main import wire
from capward_dispatcher.settings import Settings

raise SystemExit(run("dispatcher", Settings, wire))
