from capward.mesh.runtime.process import run
from capward.mesh.runtime.settings import ServiceSettings
from capward_evaluator.main import wire

raise SystemExit(run("evaluator", ServiceSettings, wire))
