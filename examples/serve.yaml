# serve run serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000
grpc_options: # Ray opens this port on every interface
  port: 8001
  grpc_servicer_functions: [ray_deployment.add_grpc_service]
applications:
  - name: laya
    route_prefix: /
    import_path: ray_deployment:build_app
    logging_config: { enable_access_log: false } # a line takes longer than a decision
    args:
      bundle: [phishing] # folders on the head node, or URIs
      batch_rows: 128 # any other setting can go here too
