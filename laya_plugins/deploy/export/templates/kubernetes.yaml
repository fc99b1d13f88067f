# Written by `laya-plugins export`. An API server accepts this file, but no pod has been run from it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: $name
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: $name }
  template:
    metadata:
      labels: { app.kubernetes.io/name: $name }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "$metrics_port" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: $pod_security
      # 5 s to leave the Services, 10 s for the calls in flight, and 20 s for Redis and the trace.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: { app.kubernetes.io/name: $name } }
      containers:
        - name: server
          image: $image
          $start
          env:
            - { name: NUMBA_CACHE_DIR, value: /tmp/numba }$variables
          # Any other settings, such as LAYA_PLUGINS_API_KEY.
          envFrom: [{ secretRef: { name: $name-settings, optional: true } }]
          securityContext: $container_security
          resources:
            requests: $resources
            limits: $resources
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          startupProbe: # a new pod compiles the kernels for its processor
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            timeoutSeconds: 5
            failureThreshold: 12
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
---
apiVersion: v1
kind: Service
metadata:
  name: $name
spec:
  selector: { app.kubernetes.io/name: $name }
  ports: [{ name: http, port: 8000, targetPort: http }]
---
# Headless, so that a client spreads its calls over the pods. One connection reaches only one.
apiVersion: v1
kind: Service
metadata:
  name: $name-grpc
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: $name }
  ports: [{ name: grpc, port: 8001, appProtocol: grpc }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: $name
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: $name }
