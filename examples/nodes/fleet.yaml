# Two worker nodes. See docs/nodes.md.
#
#   capward node compile node-1 -f fleet.yaml -o node-1.json
#   capward-host apply node-1.json --root / --state /var/lib/capward-host --identity node-1
#
# Each node already has capward installed for the Python named below, and its logins in
# /etc/capward-worker.secrets: NATS_URL, REDIS_URL and CAPWARD_WORKER_TOKEN.
version: 1

values:
  python: /opt/capward/venv/bin/python

nodes:
  node-1:
    modules: [worker, large-machine]
  node-2:
    modules: [worker, small-machine]
    values:
      pool: edge
      memory: 256M
