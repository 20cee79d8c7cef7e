apiVersion: v1
kind: Service
metadata:
  name: prefill-pool-server
spec:
  selector: {app: prefill-pool-server}
  ports:
    - {name: http, port: 8000, targetPort: http}
