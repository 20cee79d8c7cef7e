apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: prefill-pool-state
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 100Gi}}
---
# Every node reads the model from here, so that only the server downloads it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: prefill-pool-models
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 20Gi}}
