apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: prefill-pool
spec:
  rayVersion: "2.61.0"  # that of the image
  authOptions: {mode: token}  # KubeRay makes the secret prefill-pool, and gives its token to every node.
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}  # The head lists, routes and writes. It runs no worker.
    template:
      metadata:
        labels: {app: prefill-pool-server}
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
        containers:
          # Batches run here as Ray jobs, so it needs the state folder and any credentials for buckets too.
          - name: head
            image: prefill-pool
            envFrom:
              - secretRef: {name: prefill-pool-buckets, optional: true}
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts:
              - {name: ray-logs, mountPath: /tmp/ray}
              - {name: state, mountPath: /state}
              - {name: models, mountPath: /models}
          # It reaches the head's daemons through their sockets in /tmp/ray.
          - name: server
            image: prefill-pool
            command: [prefill-pool, serve, --address, "$(POD_IP):6379", --host, 0.0.0.0]
            ports:
              - {name: http, containerPort: 8000}
            envFrom:
              - secretRef: {name: prefill-pool-buckets, optional: true}
            env:
              - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: prefill-pool, key: auth_token}}}
              - {name: REDIS_PASSWORD, valueFrom: {secretKeyRef: {name: prefill-pool-keys, key: redis-password}}}
              - {name: PREFILL_POOL_REDIS, value: "redis://:$(REDIS_PASSWORD)@prefill-pool-redis:6379"}
              - {name: PREFILL_POOL_API_KEY, valueFrom: {secretKeyRef: {name: prefill-pool-keys, key: api-key}}}
              - {name: PREFILL_POOL_MIN_WORKERS, value: "0"}
              - {name: PREFILL_POOL_MAX_WORKERS, value: "32"}
            # Workers join through a service that lists the head before it is ready, which it is only once one has started.
            startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 180}
            livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 30}
            resources:
              limits: {cpu: "1", memory: 4Gi}
            volumeMounts:
              - {name: ray-logs, mountPath: /tmp/ray}
              - {name: state, mountPath: /state}
              - {name: models, mountPath: /models}
        volumes:
          - {name: ray-logs, emptyDir: {}}
          - {name: state, persistentVolumeClaim: {claimName: prefill-pool-state}}
          - {name: models, persistentVolumeClaim: {claimName: prefill-pool-models}}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
            - name: worker
              image: prefill-pool
              envFrom:
                - secretRef: {name: prefill-pool-buckets, optional: true}
              # Workers pin themselves to the pod's first cores, so use the kubelet's static CPU manager policy,
              # or one pod a machine. The memory holds one worker a core.
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: models, mountPath: /models}
          volumes:
            - {name: models, persistentVolumeClaim: {claimName: prefill-pool-models}}
