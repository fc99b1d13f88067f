# Written by `laya-plugins export ray`, for KubeRay 1.6 or later. No pod has been run from it.
# KubeRay makes the Service $name-serve-svc, with HTTP on port 8000 and gRPC on 8001.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: $name
spec:
  serveConfigV2: |
$serve
  rayClusterConfig:
    rayVersion: "$ray"
    authOptions: { mode: token } # Ray's head does not start without a token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      securityContext: $container_security
    headGroupSpec:
      rayStartParams: { num-cpus: "0" } # no replica runs here
      template:
        spec:
          securityContext: $pod_security
          terminationGracePeriodSeconds: 60
          containers:
            - name: head
              image: $image
              securityContext: $container_security
              env: [{ name: RAY_SERVE_GRPC_MAX_MESSAGE_SIZE, value: "$message_limit" }]
              envFrom: [{ secretRef: { name: $name-settings, optional: true } }]
              resources:
                requests: { cpu: 1, memory: 4Gi }
                limits: { cpu: 2, memory: 4Gi }
              ports:
                - { name: gcs, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
                - { name: serve-grpc, containerPort: 8001 } # KubeRay's Service takes its ports from here
                - { name: metrics, containerPort: 8080 }
              readinessProbe:
                httpGet: { path: /api/gcs_healthz, port: 8265 }
                timeoutSeconds: 5
                periodSeconds: 5
              livenessProbe:
                httpGet: { path: /api/gcs_healthz, port: 8265 }
                initialDelaySeconds: 30
                timeoutSeconds: 5
                periodSeconds: 5
                failureThreshold: 120
              lifecycle:
                preStop:
                  exec: { command: [sleep, "5"] }
    workerGroupSpecs:
      - groupName: replicas
        replicas: $min_pods
        minReplicas: $min_pods
        maxReplicas: $max_pods
        rayStartParams: { num-cpus: "$replicas_per_pod" }
        template:
          metadata:
            labels: { app.kubernetes.io/name: $name }
          spec:
            securityContext: $pod_security
            terminationGracePeriodSeconds: 60
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: topology.kubernetes.io/zone
                whenUnsatisfiable: ScheduleAnyway
                labelSelector: { matchLabels: { app.kubernetes.io/name: $name } }
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector: { matchLabels: { app.kubernetes.io/name: $name } }
            containers:
              - name: worker
                image: $image
                securityContext: $container_security
                # Ray refuses a larger gRPC message unread. Raise it with max_request_bytes.
                env: [{ name: RAY_SERVE_GRPC_MAX_MESSAGE_SIZE, value: "$message_limit" }]
                # For LAYA_PLUGINS_API_KEY, LAYA_PLUGINS_REDIS_URL and the like.
                envFrom: [{ secretRef: { name: $name-settings, optional: true } }]
                resources: # a core for each replica, and one for the proxy
                  requests: $resources
                  limits: $resources
                ports:
                  - { name: serve, containerPort: 8000 }
                  - { name: serve-grpc, containerPort: 8001 }
                  - { name: metrics, containerPort: 8080 }
                readinessProbe: # the proxy has a replica to send to, and is not draining
                  httpGet: { path: /-/healthz, port: 8000 }
                  periodSeconds: 2
                  failureThreshold: 2
                livenessProbe:
                  httpGet: { path: /api/local_raylet_healthz, port: 52365 }
                  initialDelaySeconds: 30
                  periodSeconds: 5
                  failureThreshold: 24
                lifecycle:
                  preStop: # time to leave the Service, before Ray drains the node
                    exec: { command: [sleep, "5"] }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: $name
spec:
  minAvailable: $min_available # the only form that works for pods which a RayCluster owns
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: $name }
