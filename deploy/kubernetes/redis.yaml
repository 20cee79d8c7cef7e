# A cache, which may lose everything. The image of prefill-pool has a redis-server.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill-pool-redis
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: prefill-pool-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: prefill-pool-redis}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: redis
          image: prefill-pool
          # The password goes in as a config file, since arguments show in the list of processes.
          command:
            - bash
            - -c
            - exec redis-server - --save "" --maxmemory 6gb --maxmemory-policy allkeys-lru <<< "requirepass $REDIS_PASSWORD"
          env:
            - {name: REDIS_PASSWORD, valueFrom: {secretKeyRef: {name: prefill-pool-keys, key: redis-password}}}
          readinessProbe: {tcpSocket: {port: 6379}}
          resources:
            limits: {cpu: "1", memory: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: prefill-pool-redis
spec:
  selector: {app.kubernetes.io/name: prefill-pool-redis}
  ports:
    - {name: redis, port: 6379}
