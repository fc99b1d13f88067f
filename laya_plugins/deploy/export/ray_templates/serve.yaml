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
    args:
      bundle: [$bundle] # version $version, digest $digest$model
      threads: 1 # as many as num_cpus; any other setting may follow
    deployments:
      - name: LayaDeployment
        ray_actor_options: { num_cpus: 1, num_gpus: $gpus }
        autoscaling_config:
          min_replicas: $min_replicas
          max_replicas: $max_replicas
          target_ongoing_requests: 16 # Serve's 2 would add replicas before any batch formed
          upscale_delay_s: 10
          downscale_delay_s: 300 # each replica that goes takes its cache along
