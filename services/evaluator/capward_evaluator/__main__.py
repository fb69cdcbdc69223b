from capward.mesh.process import run
from capward_evaluator.main import wire

raise SystemExit(run("evaluator", wire))
