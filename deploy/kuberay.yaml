# UNTESTED: no Kubernetes cluster has run this. It needs the KubeRay operator, an image of your own with Python 3.11+
# and prefill-pool, a volume claim named prefill-pool-state, and a secret named prefill-pool with the keys
# ray-token, api-key and redis-url. Start the server with:
#   kubectl exec -it HEAD_POD -- prefill-pool serve --address auto --host 0.0.0.0 --state-dir /state
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: prefill-pool
spec:
  enableInTreeAutoscaling: true
  autoscalerOptions:
    env:
      - &token {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: prefill-pool, key: ray-token}}}
      - &auth {name: RAY_AUTH_MODE, value: token}  # Before Ray 2.61, a node without it ignores the token.
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}  # the head reads, hashes and routes; it runs no worker
    template:
      spec:
        containers:
          - name: head
            image: &image YOUR_IMAGE
            ports:
              - {name: gcs, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: http, containerPort: 8000}
            env:
              - *token
              - *auth
              - &quiet {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: PREFILL_POOL_API_KEY, valueFrom: {secretKeyRef: {name: prefill-pool, key: api-key}}}
              - {name: PREFILL_POOL_REDIS, valueFrom: {secretKeyRef: {name: prefill-pool, key: redis-url}}}
              - {name: PREFILL_POOL_MAX_WORKERS, value: "32"}
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts:
              - {name: state, mountPath: /state}
        volumes:
          - {name: state, persistentVolumeClaim: {claimName: prefill-pool-state}}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: *image
              env: [*token, *auth, *quiet]
              # Workers pin themselves to the pod's first cores, so use the kubelet's static CPU manager policy,
              # or one pod a machine. The memory holds one worker a core.
              resources:
                limits: {cpu: "4", memory: 16Gi}
