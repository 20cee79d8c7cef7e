# docs/deploy.md says what this needs. Name your image here, or in an overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [ray-cluster.yaml, redis.yaml, service.yaml, volumes.yaml]
images:
  - {name: prefill-pool, newName: registry.example.com/prefill-pool, newTag: latest}
