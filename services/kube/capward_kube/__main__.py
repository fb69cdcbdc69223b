from capward_kube.main import run

raise SystemExit(run())
