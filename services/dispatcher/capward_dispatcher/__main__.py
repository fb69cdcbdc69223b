from capward.mesh.process import run
from capward_dispatcher.main import wire

raise SystemExit(run("dispatcher", wire))
