from capward.mesh.runtime.startup import quick_imports

with quick_imports():
    from capward.mesh.runtime.process import run
    from capward_evidence.main import wire
    from capward_evidence.settings import Settings

raise SystemExit(run("evidence", Settings, wire))
