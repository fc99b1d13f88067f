# Start each node with RAY_SERVE_GRPC_MAX_MESSAGE_SIZE=$message_limit, or Ray reads up to 2 GB a call.
proxy_location: EveryNode
http_options:
  host: $host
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
      bundle: [$bundle] # version $version, digest $digest$model
      threads: 1 # keep this equal to num_cpus; add any other settings below
    deployments:
      - name: LayaDeployment
        ray_actor_options: { num_cpus: 1, num_gpus: $gpus }
        autoscaling_config:
          min_replicas: $min_replicas
          max_replicas: $max_replicas
          target_ongoing_requests: 16 # Serve's default of 2 scales up before batches can form
          upscale_delay_s: 10
          downscale_delay_s: 300 # removing a replica also loses its cache
