from capward.mesh.runtime.startup import quick_imports

with quick_imports():
    from capward.mesh.runtime.process import run
    from capward_registry.main import wire
    from capward_registry.settings import Settings

raise SystemExit(run("registry", Settings, wire))
