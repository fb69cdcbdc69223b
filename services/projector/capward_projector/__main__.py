from capward.mesh.runtime.startup import quick_imports

with quick_imports():
    from capward.mesh.runtime.process import run
    from capward_projector.main import wire
    from capward_projector.settings import Settings

raise SystemExit(run("projector", Settings, wire))
