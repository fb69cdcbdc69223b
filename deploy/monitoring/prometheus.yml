# Scrapes a mesh on this machine. Put a viewer's key in the file `key` beside this one:
#
#   capward key create prometheus --role viewer --all-tenants

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: capward # CapwardUnreachable goes by this name
    metrics_path: /api/v1/metrics
    authorization:
      credentials_file: key
    static_configs:
      - targets: ["127.0.0.1:8081"]
