from capward.mesh.runtime.startup import quick_imports

with quick_imports():
    from capward.mesh.runtime.process import run
    from capward_dispatcher.main import wire
    from capward_dispatcher.settings import Settings

raise SystemExit(run("dispatcher", Settings, wire))
