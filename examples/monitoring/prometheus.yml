# prometheus --config.file=prometheus.yml --web.listen-address=127.0.0.1:9090
# Keep only the job for your platform. The ports match `laya-plugins serve --metrics-port 8002`.
global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: ray
    static_configs: [{ targets: ["127.0.0.1:8002"] }] # one target per Ray node
    authorization: { credentials_file: ray-token } # a file holding the cluster's RAY_AUTH_TOKEN
    metric_relabel_configs: # strip the ray_ prefix that Ray adds to each name
      - { source_labels: [__name__], regex: "ray_(laya_.*)", target_label: __name__ }
  - job_name: bento
    static_configs: [{ targets: ["127.0.0.1:8000"] }]
  - job_name: triton
    static_configs: [{ targets: ["127.0.0.1:8002"] }]
