# One pod that is Ray's head and runs the model. An overlay gives it an image, resources and a serveConfigV2.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - cache.yaml
  - network-policy.yaml
  - ray-service.yaml
  - service.yaml
