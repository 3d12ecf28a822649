# gradserve on KubeRay. docs/cluster.md says how to use it.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: gradserve
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
      keep_alive_timeout_s: 75
    applications:
      - name: gradserve
        route_prefix: /
        import_path: gradserve_service.cluster.kuberay:build
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        metadata:
          labels: &labels
            app: gradserve
        spec:
          containers:
            - name: head
              image: &image gradserve-ray
              resources:
                limits: {cpu: "2", memory: 8Gi}
              env: &env
                - name: GRADSERVE_API_KEYS
                  valueFrom:
                    secretKeyRef: {name: gradserve, key: api-keys}
                - name: GRADSERVE_OWNER_KEYS
                  valueFrom:
                    secretKeyRef: {name: gradserve, key: owner-keys, optional: true}
                - {name: GRADSERVE_DATA_DIR, value: /var/lib/gradserve}
                - {name: GRADSERVE_HOST, value: 0.0.0.0}
                - {name: GRADSERVE_DEVICE, value: cuda}
                # Each change of scale loses most unnamed tensors. Make these equal if you use any.
                - {name: GRADSERVE_MIN_REPLICAS, value: "1"}
                - {name: GRADSERVE_MAX_REPLICAS, value: "8"}
                # What `gradserve cluster` sets for its direct ingress.
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM, value: hdr(x-session-id)}
                - {name: RAY_SERVE_HAPROXY_TUNE_BUFSIZE, value: "262144"}
                - {name: RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S, value: "75"}
                - {name: RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S, value: "2"}
                - {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels: *labels
          spec:
            # This lets the image's user write to the volume.
            securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
            volumes:
              - name: named-tensors
                persistentVolumeClaim: {claimName: gradserve-data}
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                env: *env
                volumeMounts:
                  - {name: named-tensors, mountPath: /var/lib/gradserve}
---
# All replicas share the named tensors, so the storage class must allow many writers and file locks.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gradserve-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
# Whoever reaches Ray's dashboard or control ports can run code. Only Ray and its operator may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gradserve
spec:
  podSelector:
    matchLabels:
      app: gradserve
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
    # Ray's metrics, for a Prometheus in this namespace or in one of those named here.
    - ports:
        - port: 8080
      from:
        - podSelector: {}
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: [monitoring, prometheus-system]
    - from:
        - podSelector:
            matchLabels:
              app: gradserve
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
