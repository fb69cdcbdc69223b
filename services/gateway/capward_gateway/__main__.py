from capward.mesh.runtime.startup import quick_imports

with quick_imports():
    from capward.mesh.runtime.process import run
    from capward_gateway.main import wire
    from capward_gateway.settings import Settings

raise SystemExit(run("gateway", Settings, wire))
