from capward.mesh.runtime.startup import quick_imports

with quick_imports():
    from capward.mesh.runtime.process import run
    from capward_payloads.main import wire
    from capward_payloads.settings import Settings

raise SystemExit(run("payloads", Settings, wire))
