from capward.mesh.runtime.startup import quick_imports

with quick_imports():
    from capward.mesh.runtime.process import run
    from capward_validator.main import wire
    from capward_validator.settings import Settings

raise SystemExit(run("validator", Settings, wire))
