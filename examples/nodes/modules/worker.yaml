version: 1
requires: [worker-files, limits]

resources:
  - id: worker
    type: service
    unit: capward-worker.service
    state: running
    enabled: true
    restart_on: [worker-code, worker-settings, worker-unit, worker-limits]
