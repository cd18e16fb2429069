# Put your own addresses in. Files are looked for beside this one; see docs/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: sluicefs-nodes
    scheme: https
    tls_config: { ca_file: sluicefs-ca.pem }
    authorization: { credentials_file: sluicefs-token }
    static_configs:
      - targets: ["10.0.0.1:7443", "10.0.0.2:7443", "10.0.0.3:7443"]

  # sluicefs mount --metrics IP:9420
  - job_name: sluicefs-mounts
    static_configs:
      - targets: ["10.0.1.1:9420"]

  # sluicefs.monitor.Watched(loader, port=9400), with a port for each rank
  - job_name: sluicefs-loaders
    static_configs:
      - targets: ["10.0.1.1:9400", "10.0.1.1:9401"]
