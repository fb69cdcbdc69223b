from capward.mesh.runtime.startup import quick_imports

with quick_imports():
    from capward.mesh.runtime.process import run
    from capward_verifier.main import wire
    from capward_verifier.settings import Settings

raise SystemExit(run("verifier", Settings, wire))
