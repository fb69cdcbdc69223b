version: 1
requires: [worker-files]
provides: [limits]
excludes: [limits] # a node has one set

values:
  memory: 8G

resources:
  - id: worker-limits
    type: file
    path: /etc/systemd/system/capward-worker.service.d/limits.conf
    content: |
      [Service]
      MemoryMax={{ memory }}
