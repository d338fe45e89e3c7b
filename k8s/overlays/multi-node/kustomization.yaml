# DeepSeek-R1 over two GPU pods and a pod for the experts that they have no memory for. The head only routes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/models
images:
  - {name: ktray, newTag: cuda}
patches:
  - target: {kind: RayService, name: ktray}
    path: ray-service.yaml
  - target: {kind: PersistentVolumeClaim, name: ktray-cache}
    patch: |
      - {op: replace, path: /spec/accessModes, value: [ReadWriteMany]}
