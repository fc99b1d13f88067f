# Written by `laya-plugins export ray`, for KubeRay. It has not been tried on a Kubernetes cluster.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: $name
spec:
  serveConfigV2: |
$serve
  rayClusterConfig:
    rayVersion: "$ray"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: { num-cpus: "0" } # no replica runs here
      template:
        spec:
          containers:
            - name: head
              image: $image
              env: [{ name: RAY_SERVE_GRPC_MAX_MESSAGE_SIZE, value: "$message_limit" }]
              envFrom: [{ secretRef: { name: $name-settings, optional: true } }]
              resources:
                requests: { cpu: 1, memory: 4Gi }
                limits: { cpu: 2, memory: 4Gi }
              ports:
                - { name: gcs, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
                - { name: metrics, containerPort: 8080 }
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
                # Ray refuses a larger gRPC message unread. Raise it with max_request_bytes.
                env: [{ name: RAY_SERVE_GRPC_MAX_MESSAGE_SIZE, value: "$message_limit" }]
                # For LAYA_PLUGINS_API_KEY, LAYA_PLUGINS_REDIS_URL and the like.
                envFrom: [{ secretRef: { name: $name-settings, optional: true } }]
                resources: # a core for each replica, and one for the proxy
                  requests: $resources
                  limits: $resources
                ports:
                  - { name: serve, containerPort: 8000 }
                  - { name: grpc, containerPort: 8001 }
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
---
apiVersion: v1
kind: Service
metadata:
  name: $name-grpc
spec:
  selector: { app.kubernetes.io/name: $name }
  ports: [{ name: grpc, port: 8001, appProtocol: grpc }]
